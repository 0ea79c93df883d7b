"""Axolotl's plugin, on a stand-in for its base class. Axolotl pins other versions than the tests have."""

import importlib.metadata
import pkgutil
import sys
from types import SimpleNamespace

import pytest
from shrink import tiny_config
from test_hf_scripts import RIGHT
from tiny import assert_exact, build

import packattn


class Config(dict):
    __getattr__ = dict.get


@pytest.fixture
def plugin(monkeypatch):
    monkeypatch.setitem(sys.modules, "axolotl.integrations.base", SimpleNamespace(BasePlugin=object))
    (point,) = importlib.metadata.distribution("packattn").entry_points.select(group="axolotl.plugins")
    return point.load()()


@pytest.mark.parametrize("chosen", [False, True])
def test_the_option_switches_the_backend(plugin, chosen):
    config = Config(pkgutil.resolve_name(plugin.get_input_args())(packattn=chosen).model_dump(), lora_o_kernel=True)
    model, batch = (
        build(tiny_config("llama"), "sdpa"),
        RIGHT | {"labels": RIGHT["input_ids"].masked_fill(RIGHT["attention_mask"] == 0, -100)},
    )
    expected = model(**batch).loss
    plugin.register(config)
    plugin.pre_model_load(config)
    plugin.post_model_build(config, model)
    assert_exact(model(**batch).loss, expected)
    saved = packattn.savings(model)
    assert (saved.tokens_computed < saved.tokens_given) == chosen
    assert config.lora_o_kernel and config.lora_mlp_kernel is (False if chosen else None)


@pytest.mark.parametrize("option", ["sample_packing", "batch_flattening", "context_parallel_size"])
def test_options_that_need_another_attention_are_refused(plugin, option):
    plugin.pre_model_load(Config({option: 2}))
    with pytest.raises(ValueError, match=f"packattn: .*{option}"):
        plugin.pre_model_load(Config({"packattn": True, option: 2}))
