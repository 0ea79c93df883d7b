"""Keeps `torch.compile`'s cache on disk from serving a graph that another release of packattn traced.

That cache knows an op by its name, and so would hand a new packattn the inner ops of an old one. Its key holds
`torch.compiler.config.cache_key_tag`, which each thread has its own of and which users may replace. The compiler runs
the ops on fake tensors before it asks the cache, so each op's fake puts packattn's tags back.
"""

import zlib
from pathlib import Path

import torch.compiler.config

_tags: list[str] = []


def add_tag(tag: str) -> None:
    """Make every cached graph depend on `tag`."""
    _tags.append(f" [packattn {tag}]")
    restore_tags()


def restore_tags() -> None:
    for tag in _tags:
        if tag not in torch.compiler.config.cache_key_tag:
            torch.compiler.config.cache_key_tag += tag


_sources = sorted(Path(__file__).parents[1].rglob("*.py"))
add_tag(f"{zlib.crc32(b''.join(path.read_bytes() for path in _sources)):x}")
