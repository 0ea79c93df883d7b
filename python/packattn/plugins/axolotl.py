"""Axolotl's option `packattn: true`. It checks `attn_implementation` against its own list, so that cannot serve."""

from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import BaseModel

from packattn.hf import AUTO


class Arguments(BaseModel):
    packattn: bool = False


class Plugin(BasePlugin):
    def get_input_args(self) -> str:
        return f"{__name__}.Arguments"

    def register(self, cfg: Any) -> None:
        """Axolotl's LoRA kernels are on by default, and replace the layers' code, which would stop the packing."""
        if cfg.get("packattn"):
            for part in ("mlp", "qkv", "o", "embedding"):
                cfg.setdefault(f"lora_{part}_kernel", False)

    def pre_model_load(self, cfg: Any) -> None:
        if not cfg.packattn:
            return
        for option in ("sample_packing", "eval_sample_packing", "batch_flattening"):
            if cfg.get(option):
                raise ValueError(f"packattn: it packs each batch itself, so set `{option}: false`")
        if (cfg.context_parallel_size or 1) > 1:
            raise ValueError("packattn: Axolotl's context_parallel_size needs Axolotl's own attention. Leave it out")

    def post_model_build(self, cfg: Any, model: Any) -> None:
        if cfg.packattn:
            model.set_attn_implementation(AUTO)
