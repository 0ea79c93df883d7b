"""Models under the compiler's CUDA graphs, where a plan is made outside the graph that reads it."""

import pytest
import torch
from shrink import tiny_config
from tiny import alone, assert_exact, build, pack, padded, random_documents, without

pytestmark = pytest.mark.caching_allocator


@pytest.mark.usefixtures("in_graphs")
@pytest.mark.parametrize("backend", [pytest.param("packattn", marks=pytest.mark.slow), "packattn_auto"])
def test_generating_from_a_static_cache(backend):
    """On a GPU, `generate` then compiles its steps for CUDA graphs unasked."""
    config, batch = tiny_config("llama", layers=1), padded(random_documents((9, 4)), "left")
    options = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    expected = build(config, "eager").generate(**batch, **options)
    model, batch = build(config, backend).cuda(), {name: value.cuda() for name, value in batch.items()}
    actual = model.generate(**batch, **options, cache_implementation="static")
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert_exact(torch.stack(actual.logits), torch.stack(expected.logits))


@torch.no_grad()
def test_a_hybrid_whose_layers_are_compiled(in_graphs):
    config = tiny_config("lfm2", layers=2)
    model, eager = build(config, "packattn").cuda(), build(config, "eager")
    for layer in model.model.layers:
        layer.forward = in_graphs(layer.forward)
    for lengths in ((20, 12), (3, 29), (9, 9, 14)):
        documents = random_documents(lengths)
        batch = {name: value.cuda() for name, value in without(pack(documents), "labels").items()}
        torch.compiler.cudagraph_mark_step_begin()
        assert_exact(model(**batch, use_cache=False).logits[0], alone(eager, documents))
