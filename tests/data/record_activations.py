"""Records activations.pt: attention's inputs and incoming gradient in HuggingFaceTB/SmolLM2-135M-Instruct (Apache-2.0).

It keeps the first key head of two layers, with its three query heads, on one document of 96 tokens.
"""

import textwrap
from pathlib import Path

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

MODEL, LAYERS, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", (0, 15), 96
seen = []


def record(module, query, key, value, attention_mask, **_):
    out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    out.retain_grad()
    seen.append((query, key, value, out))
    return out.transpose(1, 2), None


def keep(tensor, heads):
    return tensor[0, :heads].detach().transpose(0, 1).contiguous().bfloat16()


AttentionInterface.register("record", record)
model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="record", dtype=torch.float32)
ids = AutoTokenizer.from_pretrained(MODEL)(textwrap.TextWrapper.__doc__, return_tensors="pt").input_ids[:, :TOKENS]
model(ids, labels=ids).loss.backward()
cases = [
    dict(
        query=keep(q, 3),
        key=keep(k, 1),
        value=keep(v, 1),
        grad_out=keep(out.grad, 3),
        cu_seqlens=torch.tensor([0, TOKENS]),
    )
    for q, k, v, out in (seen[layer] for layer in LAYERS)
]
torch.save(cases, Path(__file__).with_name("activations.pt"))
