"""The portable kernels' tile sizes. Nothing here depends on a length."""

from typing import NamedTuple

from packattn.triton_kernels.variant import Variant


class Tiles(NamedTuple):
    rows: int
    """A row is one query with one head of a group."""
    keys: int
    warps: int
    stages: int
    registers: int | None = None
    """A cap on each thread's registers, which lets more programs share a multiprocessor."""


class TileSet(NamedTuple):
    """The tiles of each portable kernel, for one dtype and head size."""

    forward: Tiles
    short: Tiles
    """Its `keys` is the longest document that takes the one-pass backward, or 0 if no tile fits."""
    query_gradient: Tiles
    key_gradient: Tiles
    """Shares a launch, and so its warps and stages, with `query_gradient`."""


# By element bytes and head size. Every entry fits the 99 KB of shared memory of sm_86 and sm_89.
# The one-pass tiles stay under 64 rows and keys. At 64 Triton uses wgmma, and ptxas 12.8 then miscompiles that kernel.
# bench/tune.py times the alternatives.
TILES = {
    (2, 64): TileSet(Tiles(128, 64, 4, 2), Tiles(32, 32, 4, 1), Tiles(64, 64, 4, 2), Tiles(64, 64, 4, 2)),
    (2, 128): TileSet(Tiles(64, 64, 4, 2), Tiles(32, 32, 4, 1), Tiles(64, 32, 4, 2), Tiles(32, 64, 4, 2)),
    (2, 256): TileSet(Tiles(64, 32, 4, 2), Tiles(16, 32, 4, 1), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)),
    (2, 512): TileSet(Tiles(32, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
    (4, 64): TileSet(Tiles(32, 32, 4, 1), Tiles(32, 16, 4, 1), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)),
    (4, 128): TileSet(Tiles(32, 32, 8, 1), Tiles(16, 16, 8, 1), Tiles(32, 16, 8, 1), Tiles(16, 32, 8, 1)),
    (4, 256): TileSet(Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1), Tiles(16, 16, 8, 1)),
    (4, 512): TileSet(Tiles(8, 16, 8, 1), Tiles(0, 0, 0, 0), Tiles(4, 16, 8, 1), Tiles(16, 4, 8, 1)),
}


# tf32 products want a second, transposed copy of some tiles.
TF32_TILES = TILES | {
    (4, 256): TILES[4, 256]._replace(short=Tiles(8, 16, 8, 1)),
    (4, 512): TILES[4, 512]._replace(key_gradient=Tiles(8, 4, 8, 1)),
}
# Where Hopper's larger shared memory pays. Measured on an H100.
HOPPER_TILES = TILES | {
    (2, 256): TILES[2, 256]._replace(query_gradient=Tiles(128, 32, 8, 2), key_gradient=Tiles(64, 64, 8, 2)),
}
# A T4 has 64 KB. Triton does not use its tensor cores, and widens every operand to fp32, so one row serves all dtypes.
TURING_TILES = {
    64: TileSet(Tiles(32, 32, 4, 1), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1), Tiles(32, 32, 8, 1)),
    128: TILES[4, 128],
    256: TileSet(Tiles(16, 16, 8, 1), Tiles(4, 16, 8, 1), Tiles(8, 16, 8, 1), Tiles(16, 8, 8, 1)),
    512: TileSet(Tiles(4, 8, 8, 1), Tiles(0, 0, 0, 0), Tiles(4, 8, 8, 1), Tiles(8, 4, 8, 1)),
}


def tiles_for(variant: Variant) -> TileSet:
    if variant.architecture < 80:
        return TURING_TILES[variant.block]
    table = HOPPER_TILES if variant.architecture == 90 else TF32_TILES if variant.tf32 else TILES
    return table[variant.element_bytes, variant.block]
