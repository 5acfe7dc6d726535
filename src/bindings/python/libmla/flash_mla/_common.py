"""What decode and prefill describe alike."""

from __future__ import annotations

import torch
from torch import Tensor

from .._abi import AttentionArgs, Cache, Mask, Selection, Strides
from ..tensors import FORMATS, Call, strides_of


def attention_args(
    q: Tensor, out_type: torch.dtype, softmax_scale: float | None, causal: bool
) -> AttentionArgs:
    """All but the lengths, the keys and where the results go."""
    # The library would take a zero as its default.
    if softmax_scale is not None and not softmax_scale > 0:
        raise ValueError(f"softmax_scale is {softmax_scale}; it must be positive, or None")
    q_format, q_encoding = FORMATS[q.dtype]
    return AttentionArgs(
        heads=q.shape[-2],
        q_format=q_format,
        q_encoding=q_encoding,
        mask=Mask.CAUSAL if causal else Mask.NONE,
        softmax_scale=softmax_scale or 0,
        q=q.data_ptr(),
        q_strides=strides_of(q),
        out_format=FORMATS[out_type][0],
    )


def select(
    call: Call, cache: Cache, name: str, indices: object, shape: tuple[int, int]
) -> Selection:
    """Of [batch, q_len, topk], given the first two."""
    lists = call.rows(name, indices, (*shape, None), (torch.int32,))
    request, token, _ = lists.stride()
    topk = lists.shape[2] if cache.num_pages > 0 else 0
    address = lists.data_ptr() if topk > 0 else 0
    return Selection(topk=topk, indices=address, strides=Strides(request=request, token=token))
