"""Every private or experimental name of Triton that packattn uses, and the releases on which it may use them."""

import triton

TESTED_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")


def is_tested_triton() -> bool:
    """On any other release, kernels take Triton's ordinary launch and every GPU takes the portable backward."""
    return triton.__version__.startswith(TESTED_RELEASES)
