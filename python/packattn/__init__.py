"""Packed-sequence attention for PyTorch. Importing the package registers its ops and its transformers backend."""

from packattn import hf, packing
from packattn.api import flash_attn_varlen_func, varlen_attention
from packattn.distributed.ulysses import gather_tokens, split_tokens, ulysses_attention
from packattn.hf.auto.evidence import ignore_padding
from packattn.hf.auto.savings import savings
from packattn.hf.models.allow_list import tokenwise
from packattn.hf.state import Savings
from packattn.hf.tools.balance import balance
from packattn.hf.tools.check_model import check_model
from packattn.hf.tools.compile import compile
from packattn.hf.tools.helpers import document_losses, pad_packed, pool_documents, position_ids_from_mask
from packattn.hf.tools.split_batch import split_batch
from packattn.hf.tools.trl import group_by_prompt
from packattn.linear.api import varlen_conv1d, varlen_linear_attention
from packattn.prefixes.pack import PrefixPack, pack_prefixes

__all__ = [
    "PrefixPack",
    "Savings",
    "balance",
    "check_model",
    "compile",
    "document_losses",
    "flash_attn_varlen_func",
    "gather_tokens",
    "group_by_prompt",
    "ignore_padding",
    "pack_prefixes",
    "packing",
    "pad_packed",
    "pool_documents",
    "position_ids_from_mask",
    "savings",
    "split_batch",
    "split_tokens",
    "tokenwise",
    "ulysses_attention",
    "varlen_attention",
    "varlen_conv1d",
    "varlen_linear_attention",
]

hf.register()
