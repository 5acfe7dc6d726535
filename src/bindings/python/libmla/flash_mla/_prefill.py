"""Sparse prefill over latent rows, and dense prefill over expanded keys."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from .._abi import AttentionArgs, EmptyLse, Keys, Strides
from ..tensors import FORMATS, HALVES, Call, refuse_autograd, refuse_tracing, strides_of
from ._common import attention_args, select


def _prefill(call: Call, args: AttentionArgs, out: Tensor) -> None:
    args.out, args.out_strides = out.data_ptr(), strides_of(out)
    args.workspace_bytes = call.context.prefill_query(args).workspace_bytes
    args.workspace = call.scratch(args.workspace_bytes)
    call.context.prefill(args, call.stream)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends q, [tokens, heads, d_qk], to the rows of kv, [keys, kv_heads, d_qk], that are listed.

    `indices` is [tokens, kv_heads, topk], where one outside kv is a hole. `topk_length` is
    [tokens], and `attn_sink` is [heads].

    Returns out, [tokens, heads, d_v], and the max logits and the LSE, each [tokens, heads]. For a row
    that sees no key, those are -inf and +inf.
    """
    refuse_autograd({"q": q, "kv": kv, "attn_sink": attn_sink})
    call = Call(q.device)
    q = call.rows("q", q, (None,) * 3, HALVES)
    tokens, heads, d_qk = q.shape
    kv = call.rows("kv", kv, (None, None, d_qk), (q.dtype,))
    kv_heads = kv.shape[1]
    call.check("indices", indices, (tokens, kv_heads, None), (torch.int32,))
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"kv has {kv_heads} heads; they must divide q's, which are {heads}")
    if not 0 < d_v <= d_qk:
        raise ValueError(f"d_v is {d_v}; it must be 1 to {d_qk}")
    sinks = call.array("attn_sink", attn_sink, heads, torch.float32)
    lengths = call.array("topk_length", topk_length, tokens)
    out = q.new_empty((tokens, heads, d_v))
    max_logits = q.new_empty((tokens, heads), dtype=torch.float32)
    lse = torch.empty_like(max_logits)

    # A call has one list for all its heads.
    group = heads // kv_heads
    for head in range(kv_heads if out.numel() > 0 else 0):
        own = slice(head * group, (head + 1) * group)
        skipped = own.start * lse.element_size()
        args = attention_args(q[:, own], q.dtype, sm_scale, False)
        args.batch, args.q_len = 1, tokens
        cache = call.cache("kv", kv[:, None, head : head + 1], d_qk, d_v)
        args.cache = ctypes.pointer(cache)
        selection = select(call, cache, "indices", indices[None, :, head], (1, tokens))
        selection.lengths = lengths
        args.selection = ctypes.pointer(selection)
        args.sinks = sinks and sinks + skipped
        args.lse, args.max_logits = lse.data_ptr() + skipped, max_logits.data_ptr() + skipped
        args.lse_strides = args.max_logits_strides = Strides(token=heads)
        args.empty_lse = EmptyLse.POSITIVE
        _prefill(call, args, out[:, own])
    return out, max_logits, lse


class _Varlen(torch.autograd.Function):
    """So that a backward pass fails, rather than leave gradients out."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_offsets: Tensor,
        kv_offsets: Tensor,
        softmax_scale: float | None,
        causal: bool,
    ) -> tuple[Tensor, Tensor]:
        call = Call(q.device)
        q = call.rows("q", q, (None,) * 3, HALVES)
        tokens, heads, d_qk = q.shape
        k = call.rows("k", k, (None, None, d_qk), (q.dtype,))
        v = call.rows("v", v, (*k.shape[:2], None), (q.dtype,))
        q_offsets = call.rows("cu_seqlens_qo", q_offsets, (None,), (torch.int32,))
        kv_offsets = call.rows("cu_seqlens_kv", kv_offsets, q_offsets.shape, (torch.int32,))
        out = q.new_empty((tokens, heads, v.shape[2]))
        lse = q.new_empty((heads, tokens), dtype=torch.float32).T
        if out.numel() == 0 or k.numel() == 0:
            return out.zero_(), lse.fill_(-math.inf)

        keys = Keys(
            format=FORMATS[k.dtype][0],
            kv_heads=k.shape[1],
            d_qk=d_qk,
            d_v=v.shape[2],
            tokens=len(k),
            offsets=kv_offsets.data_ptr(),
            k=k.data_ptr(),
            k_strides=strides_of(k),
            v=v.data_ptr(),
            v_strides=strides_of(v),
        )
        args = attention_args(q, q.dtype, softmax_scale, causal)
        args.batch, args.q_offsets, args.q_tokens = len(q_offsets) - 1, q_offsets.data_ptr(), tokens
        args.keys = ctypes.pointer(keys)
        args.lse, args.lse_strides = lse.data_ptr(), Strides(token=1, head=tokens)
        _prefill(call, args, out)
        return out, lse

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("libmla has no backward pass")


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
    refuse_tracing()
    apply: Any = _Varlen.apply
    out, lse = apply(q, k, v, cu_seqlens_qo, cu_seqlens_kv, softmax_scale, causal)
    return out, lse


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
