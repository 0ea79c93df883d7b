"""What an attention kernel is compiled for. Nothing here depends on a length."""

from dataclasses import dataclass
from functools import cache, cached_property

from triton import next_power_of_2

from packattn.attention.checks import Signature


@dataclass(frozen=True, eq=False)
class Variant:
    """A call's head shape and options, as compile-time constants. Get one from `variant_for`: they hash by identity."""

    element_bytes: int
    heads: int
    key_heads: int
    head_size: int
    value_size: int
    softcap: bool
    dropout: bool
    alibi: bool
    cuts: str
    tf32: bool
    architecture: int
    """The compute capability without its dot: 80 for an A100, and 90 for Hopper."""

    @cached_property
    def group(self) -> int:
        return self.heads // self.key_heads

    @cached_property
    def branches(self) -> bool:
        return self.cuts == "branches"

    @cached_property
    def holes(self) -> bool:
        return self.cuts == "holes"

    @cached_property
    def head_block(self) -> int:
        """The head size, padded to what Triton can hold and multiply."""
        return max(next_power_of_2(self.head_size), 16)

    @cached_property
    def value_block(self) -> int:
        return max(next_power_of_2(self.value_size), 16)

    @cached_property
    def block(self) -> int:
        """The head size that the tables are looked up by."""
        return max(self.head_block, self.value_block, 64)

    @cached_property
    def alignment(self) -> int:
        """Every head's row starts at a multiple of this many elements."""
        vector = 16 // self.element_bytes
        return 1 if self.head_size % vector or self.value_size % vector else vector

    @cached_property
    def precision(self) -> str:
        return "ieee" if self.element_bytes == 4 and not self.tf32 else "tf32"


_one_of_each = cache(Variant)


def variant_for(signature: Signature, architecture: int, tf32: bool) -> Variant:
    options = signature.options
    return _one_of_each(
        element_bytes=signature.dtype.itemsize,
        heads=signature.heads,
        key_heads=signature.key_heads,
        head_size=signature.head_size,
        value_size=signature.value_size,
        softcap=options.softcap,
        dropout=options.dropout,
        alibi=options.alibi,
        cuts="branches" if options.branches else "holes" if options.holes else "",
        tf32=tf32,
        architecture=architecture,
    )
