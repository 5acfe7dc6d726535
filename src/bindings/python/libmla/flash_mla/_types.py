"""The drop-in takes only the queries that FlashMLA does."""

from __future__ import annotations

import torch
from torch import Tensor


def refuse_float32(q: Tensor) -> None:
    """libmla.tensors takes such queries, but on a GPU far more slowly than a caller here expects."""
    if q.dtype is torch.float32:
        raise TypeError("q is torch.float32; it must be bfloat16, float16 or float8_e4m3")
