"""The transformers backend, `attn_implementation="packattn"`, and helpers for packed batches.

`patch` wraps the `forward` of each model that chooses packattn, and of no other. `forward.py` then leads each call:

1. `models` gives the model's profile.
2. `batch` reads the inputs into one record, refuses what the model would get wrong, and completes the inputs.
3. Under `attn_implementation="packattn_auto"`, `auto` packs a padded batch, or leaves it to the default backend.
4. `masks` turns the record and transformers' own mask into a plan, once for each layer type.
5. `attention` runs every layer on that plan.

`tools` holds what users call. tests/hf/test_hf_imports.py has the order in which these may import each other.
"""

import warnings

NAME, AUTO = "packattn", "packattn_auto"
NAMES = (NAME, AUTO)
OLDEST_TRANSFORMERS = "5.17"


def register() -> None:
    """Add the backend to transformers, if that is installed. If it cannot work there, choosing it says why."""
    try:
        import transformers
        from packaging.version import Version

        if Version(transformers.__version__) < Version(OLDEST_TRANSFORMERS):
            raise ImportError(f"it needs transformers {OLDEST_TRANSFORMERS} or later, found {transformers.__version__}")
        import transformers.modeling_utils
    except Exception as error:  # A release that does not suit its dependencies may raise anything.
        if not (isinstance(error, ModuleNotFoundError) and error.name == "transformers"):
            warnings.warn(f'attn_implementation="packattn" is not available: {error}', stacklevel=2)
        return
    from packattn.compat import transformers as compat

    try:
        compat.probe()
        from packattn.hf.patch import selection
    except (ImportError, AttributeError) as error:
        compat.refuse_backends(NAMES, error)
        return
    selection.install()
