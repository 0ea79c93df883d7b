"""Every private name of another library that packattn uses. Triton's are in `triton_kernels/compat`."""

import pkgutil
import warnings
from typing import Any, NoReturn


def find(name: str, feature: str, substitute: Any = None) -> Any:
    """The private `module:attribute` that `feature` needs.

    If a release has dropped it, the result warns and is `substitute`. With no substitute, it raises when it is called.
    """
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        message = f"packattn: {feature} needs {name}, which this release of {name.partition('.')[0]} lacks"
    if substitute is not None:
        warnings.warn(f"{message}, and is turned off", stacklevel=2)
        return substitute

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    return refuse
