"""The compile-time constants of the `mma.sync` backward, and how a head shape and a card set them."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from triton.experimental.gluon import language as gl

from packattn.triton_kernels.pieces.rule import Split, choose_split
from packattn.triton_kernels.portable.table import tiles_for
from packattn.triton_kernels.variant import Variant


class Settings(NamedTuple):
    keys: int
    rows: int
    """A row is one query with one head of a group."""
    stages: int
    warps: int


# By the KB of shared memory that a block may have, and by the padded head size plus the padded value size.
# `dk` and `dv` take up to 128 registers of a thread, and that sets the keys. No row has been timed, and
# bench/tune.py times the alternatives.
SETTINGS = {
    99: {
        128: Settings(128, 64, 2, 8),
        192: Settings(128, 32, 2, 8),
        256: Settings(128, 32, 1, 8),
        320: Settings(64, 32, 2, 8),
        512: Settings(64, 16, 1, 8),
        1024: Settings(32, 16, 1, 8),
    },
    163: {
        128: Settings(128, 32, 2, 4),
        256: Settings(128, 64, 2, 8),
        320: Settings(64, 64, 2, 8),
        512: Settings(64, 64, 1, 8),
        1024: Settings(32, 32, 1, 8),
    },
}
SETTINGS[227] = SETTINGS[163] | {512: Settings(64, 64, 2, 8), 1024: Settings(32, 32, 2, 8)}
# By architecture. Every other has at least 99.
SHARED_KB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}

LARGEST_HALF = 64
LARGEST_SECTION = 8
MOST_QUERY_REGISTERS = 32
# A multiprocessor has registers for this many warps of the main kernel.
RESIDENT_WARPS = 8
ROW_WORDS = 6  # a row's record and normalisers


@dataclass(frozen=True, eq=False)
class Config:
    variant: Variant
    keys: int
    """The keys in a key tile."""
    half: int
    """A key tile of 128 is two halves, and a step skips the second if its rows cannot see it. Any other is one."""
    rows: int
    """The rows in a step."""
    stages: int
    warps: int
    panel: int
    """The columns in a panel."""
    key_panels: int
    """The panels that cover a query or a key."""
    value_panels: int
    section: int
    """Items alternate between this many key heads. More would start the long items sooner, and crowd the L2."""
    short: int
    """Documents up to this length take the one-pass backward."""
    split: Split

    @functools.cached_property
    def halves(self) -> int:
        return self.keys // self.half

    @functools.cached_property
    def query_panels(self) -> int:
        """The panels of `dq` that are in registers at once."""
        return min(max(MOST_QUERY_REGISTERS * 32 * self.warps // (self.rows * self.panel), 1), self.key_panels)

    @functools.cached_property
    def score_layout(self) -> gl.constexpr:
        return self._product_layout(self.rows, self.half, 1, self.halves)

    @functools.cached_property
    def key_gradient_layout(self) -> gl.constexpr:
        return self._product_layout(self.half, self.panel, self.halves, self.key_panels)

    @functools.cached_property
    def query_gradient_layout(self) -> gl.constexpr:
        return self._product_layout(self.rows, self.panel, 1, self.query_panels)

    def _product_layout(self, rows: int, columns: int, down: int, across: int) -> gl.constexpr:
        """For `down` by `across` results that share their operands, the warps' grid that reads the fewest of those."""

        def cost(grid: list[int]) -> tuple[int, int]:
            height, width = max(rows // grid[0], 16), max(columns // grid[1], 8)
            return height * width, height * down + width * across

        grids = [[1 << power, self.warps >> power] for power in range(self.warps.bit_length())]
        return gl.constexpr(gl.NVMMADistributedLayout([2, 0], min(grids, key=cost), [16, 8]))

    @functools.cached_property
    def copy_layout(self) -> gl.constexpr:
        """Each thread moves 16 bytes at a time, and has few rows to find the addresses of."""
        across = min(self.panel // 8, 8)
        down = min(self.warps, min(self.rows, self.half) * across // 32)
        return gl.constexpr(gl.BlockedLayout([1, 8], [32 // across, across], [down, self.warps // down], [1, 0]))

    @functools.cached_property
    def lane_layout(self) -> gl.constexpr:
        """Every warp holds all of a short vector, and so reduces it with no barrier."""
        return gl.constexpr(gl.BlockedLayout([1, 1], [32, 1], [1, self.warps], [0, 1]))


@functools.cache
def configure(variant: Variant) -> Config:
    largest = max(variant.head_size, variant.value_size)
    unit = 32 if largest <= 128 else 64 if largest <= 256 else 128
    key_width, value_width = (math.ceil(size / unit) * unit for size in (variant.head_size, variant.value_size))
    panel = math.gcd(key_width, value_width, 128)
    table = SETTINGS[SHARED_KB.get(variant.architecture, 99)]
    # Past head size 256 one side alone can fill the registers.
    width = 1024 if largest > 256 else max(key_width + value_width, 320 if largest > 128 else 0)
    settings = table[min(size for size in table if size >= width)]
    short, token_bytes = tiles_for(variant).short.keys, variant.heads * 4 * (variant.head_size + ROW_WORDS)
    return Config(
        variant=variant,
        **settings._asdict(),
        half=min(settings.keys, LARGEST_HALF),
        panel=panel,
        key_panels=key_width // panel,
        value_panels=value_width // panel,
        section=max(size for size in range(1, LARGEST_SECTION + 1) if variant.key_heads % size == 0),
        short=short,
        split=choose_split(
            variant,
            settings.keys,
            short,
            key_width + value_width,
            token_bytes,
            blocks=RESIDENT_WARPS // settings.warps,
            tapers=True,
        ),
    )
