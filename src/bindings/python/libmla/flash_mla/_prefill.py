"""Sparse prefill over latent rows, and dense prefill over expanded keys."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .. import tensors
from ..tensors._operator import require_tensor
from ._names import rename
from ._types import refuse_float32

SPARSE_NAMES = {
    "cache": "kv",
    "sinks": "attn_sink",
    "softmax_scale": "sm_scale",
    "topk_lengths": "topk_length",
}
_DENSE_NAMES = {"q_offsets": "cu_seqlens_qo", "kv_offsets": "cu_seqlens_kv"}


def checked_sparse_kv(q: Tensor, kv: Tensor, indices: Tensor, attn_sink: Tensor | None) -> Tensor:
    """Checks the shapes of a sparse prefill, and returns kv with strides that a cache can have."""
    for name, each in {"q": q, "kv": kv, "indices": indices}.items():
        require_tensor(name, each, 3)
    refuse_float32(q)
    heads, kv_heads = q.shape[1], kv.shape[1]
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"kv has {kv_heads} heads; they must divide q's, which are {heads}")
    if indices.shape[1] != kv_heads:
        raise ValueError(f"indices has lists for {indices.shape[1]} heads; kv has {kv_heads}")
    if attn_sink is not None and attn_sink.shape != (heads,):
        raise ValueError(f"attn_sink has the shape {list(attn_sink.shape)}; it must be [{heads}]")
    return kv.contiguous() if kv.stride(-1) != 1 or 0 in kv.stride() else kv


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Any, Any]:
    """Attends q, [tokens, heads, d_qk], to the rows of kv, [keys, kv_heads, d_qk], that are listed.

    `indices` is [tokens, kv_heads, topk], where one outside kv is a hole. `topk_length` is
    [tokens], and `attn_sink` is [heads]. `use_legacy` changes nothing here.

    Returns out, [tokens, heads, d_v], and the max logits and the LSE, each [tokens, heads]. For a row
    that sees no key, those are -inf and +inf. They are in base 2 if `return_log2_lse` is True, and
    are None if it is False.
    """
    kv = checked_sparse_kv(q, kv, indices, attn_sink)
    (tokens, heads), kv_heads = q.shape[:2], kv.shape[1]
    if out is None:
        out = q.new_empty((tokens, heads, max(d_v, 0)))
    max_logits, lse = (q.new_empty((tokens, heads), dtype=torch.float32) for _ in range(2))

    # A call has one list for all its heads.
    group = heads // kv_heads
    try:
        for head in range(kv_heads):
            own = (None, slice(None), slice(head * group, (head + 1) * group))
            tensors.prefill(
                q[own],
                kv[:, head : head + 1],
                indices=indices[None, :, head],
                topk_lengths=None if topk_length is None else topk_length[None],
                d_v=d_v,
                softmax_scale=None if sm_scale is None else float(sm_scale),
                sinks=None if attn_sink is None else attn_sink[own[2]],
                out=out[own],
                lse=lse[own],
                max_logits=max_logits[own],
                positive_empty_lse=True,
            )
    except (TypeError, ValueError) as error:
        rename(error, SPARSE_NAMES)
        raise
    if return_log2_lse is None:
        return out, max_logits, lse
    if return_log2_lse:
        return out, max_logits / math.log(2), lse / math.log(2)
    return out, None, None


def flash_mla_sparse_fwd_small_heads(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    active_heads: int,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The same for q's first `active_heads`. The others are padding, which the results lack."""
    sinks = None if attn_sink is None else attn_sink[:active_heads]
    return flash_mla_sparse_fwd(q[:, :active_heads], kv, indices, sm_scale, 512, sinks, topk_length)


def _varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    softmax_scale: float | None,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    try:
        for name, each in {"q": q, "q_offsets": q_offsets, "kv_offsets": kv_offsets}.items():
            require_tensor(name, each)
        refuse_float32(q)
        out, lse = tensors.prefill(
            q,
            k=k,
            v=v,
            q_offsets=q_offsets,
            kv_offsets=kv_offsets,
            softmax_scale=None if softmax_scale is None else float(softmax_scale),
            causal=bool(causal),
            transposed_lse=True,
        )
    except (TypeError, ValueError) as error:
        rename(error, _DENSE_NAMES)
        raise
    return out, lse.T


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Attends packed sequences. q, k and v are [tokens, heads, width], and the offsets [batch + 1].

    A causal mask aligns bottom-right. The result is always deterministic, and the offsets alone
    give the lengths.

    Returns out, [tokens, heads, d_v], and the LSE, [tokens, heads], which is -inf for a row that sees
    no key.
    """
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}; it must be 0")
    return _varlen(q, k, v, cu_seqlens_qo, cu_seqlens_kv, softmax_scale, causal)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """The same, where a row of `qkv` is a query, a key and a value."""
    q, kv = qkv.tensor_split([head_dim_qk], -1)
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_kvpacked_func(
        q, kv, *lengths, head_dim_qk, dropout_p, softmax_scale, causal
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """The same, where a row of `kv` is a key and a value."""
    k, v = kv.tensor_split([head_dim_qk], -1)
    lengths = (cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv)
    return flash_attn_varlen_func(q, k, v, *lengths, dropout_p, softmax_scale, causal)
