"""Tells two runs of a model that differ by rounding from two that differ."""

import torch
from torch import Tensor


def relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """The relative L2 error of each entry of the first dimension. NaN is an infinite one."""
    actual, expected = (tensor.detach().float().reshape(len(tensor), -1) for tensor in (actual, expected))
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)).nan_to_num(torch.inf)


def tolerance(dtype: torch.dtype, device: str) -> float:
    """Half of the digits of the dtype that products are taken in. TF32 has as many as fp16."""
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
    elif device == "cuda" and dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = torch.float16
    # Models take their softmax and norms in fp32 even when their weights are fp64.
    return max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) ** 0.5
