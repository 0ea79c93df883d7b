"""Every launch goes to the current stream, and no call shares memory with another."""

import pytest
import torch

from arrange import INPUTS
from configs import build, each_config
from oracle import assert_same_bits

pytestmark = pytest.mark.caching_allocator

# Long enough for the host to queue all the work behind it. The simulator holds the stream until it is waited for.
SLOW_CYCLES = 200_000_000


@each_config(["plain", "fp32"])
def test_a_side_stream_waits_for_its_slow_producer(config):
    case = build(config, "cuda", [5, 300, 40])
    expected = case.run()
    late = case.but(**{name: torch.zeros_like(getattr(case, name)) for name in (*INPUTS, "cu_seqlens")})

    def produce(*names):
        torch.cuda._sleep(SLOW_CYCLES)
        for name in names:
            getattr(late, name).copy_(getattr(case, name))

    def then_produce_the_gradient(*args, **kwargs):
        outputs = torch.ops.packattn.varlen_attention(*args, **kwargs)
        produce("grad_out")
        return outputs

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late.run()  # Leaves wrong results in the memory that this stream's next tensors get.
        produce("query", "key", "value", "cu_seqlens")
        result = late.run(then_produce_the_gradient)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


@pytest.mark.parametrize(
    ("lengths", "rounds"), [([140, 7], 2), pytest.param([1500, 7, 300, 40] * 4, 10, marks=pytest.mark.hardware)]
)
@each_config(["size128"])
def test_streams_that_run_at_once_share_no_scratch(config, lengths, rounds):
    cases = [build(config, "cuda", [*lengths, seed], seed=seed) for seed in range(3)]
    expected = [case.run() for case in cases]
    streams = [torch.cuda.Stream() for _ in cases]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLOW_CYCLES)
    results = []
    for index in [0, 1, 2] * rounds:
        with torch.cuda.stream(streams[index]):
            results.append((cases[index].run(), expected[index]))
    torch.cuda.synchronize()
    for pair in results:
        assert_same_bits(*pair)


@pytest.mark.parametrize("pinned", [False, True])
def test_offsets_on_the_host_may_be_reused_while_the_gpu_is_busy(pinned):
    case = build("plain", "cuda", [5, 300])
    expected, on_host = case.run(), torch.tensor([0, 5, 305], pin_memory=pinned)
    case.but(cu_seqlens=on_host).run()
    torch.cuda._sleep(SLOW_CYCLES)
    result = case.but(cu_seqlens=on_host).run()
    on_host.zero_()
    assert_same_bits(result, expected)
