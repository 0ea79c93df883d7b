"""A tiny random model with a tokenizer of single bytes, to stand in for a download."""

from string import ascii_lowercase

import tokenizers
import torch
import transformers


def save_tiny_model(folder):
    # A causal reranker looks its two answers up. They take the places of bytes that UTF-8 never has.
    answers = {"\xfe": "yes", "\xff": "no"}
    alphabet = [answers.get(symbol, symbol) for symbol in sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<end>").save_pretrained(folder)
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
    # Large weights, so that attention is sharp.
    config = transformers.LlamaConfig(vocab_size=257, num_hidden_layers=1, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    save_tiny_encoder(folder / "encoder", sizes)
    return str(folder)


def save_tiny_encoder(folder, sizes):
    """A reranker of single letters, whose tokenizer gives pairs their `token_type_ids`."""
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *(before + each for before in ("", "##") for each in ascii_lowercase),
    ]
    transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)}).save_pretrained(folder)
    config = transformers.BertConfig(
        vocab_size=len(pieces), num_hidden_layers=1, initializer_range=0.1, num_labels=1, **sizes
    )
    transformers.BertForSequenceClassification(config).save_pretrained(folder)
