"""Has accelerate's sampler of one rank hand out the dealt rows."""

import copy
from collections.abc import Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard

from packattn.hf.balance.costs import Costs
from packattn.hf.balance.dealing import Batch, Dealer


class Drawn:
    """One epoch of a batch sampler, which can be read again."""

    def __init__(self, sampler: Any) -> None:
        self.batches, self.batch_size = list(sampler), getattr(sampler, "batch_size", None)

    def __iter__(self) -> Iterator[Batch]:
        return map(list, self.batches)  # accelerate extends a short one in place.


class DealtShard(BatchSamplerShard):
    """A `BatchSamplerShard` becomes one in place, so that it keeps its length, its epochs and its way to resume."""

    costs: Costs
    accumulation: int

    def __iter__(self) -> Iterator[Batch]:
        drawn, ranks = Drawn(self.batch_sampler), self.num_processes
        shards = [copy.copy(self) for _ in range(ranks)]
        for rank, shard in enumerate(shards):
            shard.batch_sampler, shard.process_index = drawn, rank
        by_rank = [list(BatchSamplerShard.__iter__(shard)) for shard in shards]
        dealer, whole = Dealer(self.costs, ranks), min(map(len, by_rank))
        for begin in range(0, whole, self.accumulation):
            turns = range(begin, min(begin + self.accumulation, whole))
            yield from dealer.deal([each[turn] for turn in turns for each in by_rank])[self.process_index :: ranks]
        yield from by_rank[self.process_index][whole:]
