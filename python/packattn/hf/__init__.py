"""The transformers backend, `attn_implementation="packattn"`, and helpers for packed batches.

A forward pass takes three steps. `scope` finds the documents in the model's inputs. `mask` turns them and
transformers' own mask into a plan, once for each layer type. `attention` runs every layer on that plan.
`prefixes` packs sequences as a tree, which takes the same steps in place of documents.
`split` gives a rank its run of a batch's tokens, and `across` takes the steps for such a run.
"""

import warnings

OLDEST_TRANSFORMERS = "5.17"


def register() -> None:
    """Add the backend to transformers, if that is installed."""
    try:
        import transformers
    except ModuleNotFoundError:
        return
    from packaging.version import Version

    if Version(transformers.__version__) < Version(OLDEST_TRANSFORMERS):
        warnings.warn(
            f'attn_implementation="packattn" needs transformers {OLDEST_TRANSFORMERS} or later, '
            f"found {transformers.__version__}",
            stacklevel=2,
        )
        return
    from packattn.hf import attention, hooks, scope

    transformers.AttentionInterface.register(scope.NAME, attention.attention_forward)
    transformers.AttentionMaskInterface.register(scope.NAME, scope.create_mask)
    hooks.install()
