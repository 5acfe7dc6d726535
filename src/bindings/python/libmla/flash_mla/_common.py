"""What decode and prefill describe alike."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from .._abi import AttentionArgs, Cache, Mask, Selection, Strides
from .._struct import Pointer
from ..tensors import FORMATS, Call, strides_of


def attention_args(
    q: Tensor, out: Tensor, softmax_scale: float | None, causal: bool
) -> AttentionArgs:
    """All but the lengths, the keys and the LSE."""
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
        out=out.data_ptr(),
        out_format=FORMATS[out.dtype][0],
        out_strides=strides_of(out),
    )


def select(
    call: Call, cache: Cache, name: str, indices: object, shape: tuple[int, int], lengths: int
) -> Pointer[Selection]:
    """Of [batch, q_len, topk], given the first two and the address of the lists' lengths."""
    lists = call.rows(name, indices, (*shape, None), (torch.int32,))
    request, token, _ = lists.stride()
    topk = lists.shape[2] if cache.num_pages > 0 else 0
    strides = Strides(request=request, token=token)
    address = lists.data_ptr() if topk > 0 else 0
    return ctypes.pointer(Selection(topk=topk, indices=address, strides=strides, lengths=lengths))
