"""Changes the share of the card that the clock models, while a program runs."""

import contextlib
import ctypes
from collections.abc import Iterator


@contextlib.contextmanager
def multiprocessors(count: int) -> Iterator[None]:
    """In the block, launches run on this many. torch still reports GPUSIM_SMS, so it suits no persistent kernel."""
    if count < 1:
        raise ValueError(f"a launch needs at least one multiprocessor, not {count}")
    exchange = ctypes.CDLL("libcuda.so.1").gpusim_exchange_sms
    before = exchange(count)
    try:
        yield
    finally:
        exchange(before)
