"""The transformers backend, `attn_implementation="packattn"`, and helpers for packed batches.

`selection` wraps the `forward` of each model that chooses packattn, and of no other. A forward pass then takes 4 steps:

1. `batch` reads the inputs into one record: which tokens are real, and where documents start.
2. `call` refuses what the model would get wrong (`limits`), and gives it a 0/1 mask, right positions and right labels.
3. `mask` turns the record and transformers' own mask into a plan, once for each layer type.
4. `attention` runs every layer on that plan.

`prefixes` packs sequences as a tree, and `split` gives a rank its run of a batch's tokens. Both take the same steps.
Under `attn_implementation="packattn_auto"`, `auto` packs a padded batch between the second step and the third.
"""

import warnings

NAME, AUTO = "packattn", "packattn_auto"
NAMES = (NAME, AUTO)
OLDEST_TRANSFORMERS = "5.17"


def register() -> None:
    """Add the backend to transformers, if that is installed. If it cannot work there, choosing it says why."""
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
    from packattn.compat import transformers as compat

    try:
        compat.probe()
        from packattn.hf import attention, call, selection
    except (ImportError, AttributeError) as error:
        compat.refuse_backends(NAMES, error)
        return
    for name in NAMES:
        transformers.AttentionInterface.register(name, attention.attention_forward)
        transformers.AttentionMaskInterface.register(name, call.create_mask)
    selection.install()
