"""The dense decode variants of Hygon's port. All return what flash_mla_with_kvcache does."""

from __future__ import annotations

import torch
from torch import Tensor

from ._decode import Options, decode
from ._plan import FlashMLASchedMeta

# What each name allows. The first is what plain bytes are taken as.
_E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_CACHE_TYPES = {"fp8": _E4M3, "fp8_e4m3": _E4M3, "fp8_e5m2": (torch.float8_e5m2,)}


def _typed(k_cache: Tensor, name: str | None) -> Tensor:
    if name not in _CACHE_TYPES:
        raise ValueError(f"kv_cache_dtype is {name!r}; it must be one of {list(_CACHE_TYPES)}")
    types = _CACHE_TYPES[name]
    if k_cache.dtype in (torch.uint8, torch.int8):
        return k_cache.view(types[0])
    if k_cache.dtype not in types:
        raise TypeError(f"k_cache is {k_cache.dtype}; with {name!r} it must be {types[0]} or bytes")
    return k_cache


def _dense(
    q: Tensor,
    q_rope: Tensor | None,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    options: Options,
    meta: FlashMLASchedMeta,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    fp8_products: bool = False,
) -> tuple[Tensor, Tensor]:
    # The library takes one scale a call.
    if len(q) > 1 and any(
        isinstance(x, Tensor) and x.shape == (len(q),) for x in (q_scale, k_scale)
    ):
        results = []
        for request in range(len(q)):
            own = slice(request, request + 1)
            rope = None if q_rope is None else q_rope[own]
            a, b = [x if x is None or x.numel() == 1 else x[own] for x in (q_scale, k_scale)]
            keys = (k_cache, block_table[own], cache_seqlens[own])
            plan = FlashMLASchedMeta()
            results.append(_dense(q[own], rope, *keys, options, plan, a, b, fp8_products))
        outs, lses = zip(*results, strict=True)
        return torch.cat(outs), torch.cat(lses)

    inputs = {
        "q": q,
        "q_pe": q_rope,
        "k_cache": k_cache,
        "block_table": block_table,
        "cache_seqlens": cache_seqlens,
        "the scale of q": q_scale,
        "the scale of k_cache": k_scale,
    }
    return decode(inputs, options, meta, fp8_products)


def flash_mla_with_kvcache_q_nope_pe(
    q_nope: Tensor,
    q_pe: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> tuple[Tensor, Tensor]:
    """With the latent and RoPE parts of the queries in two tensors."""
    keys = (k_cache, block_table, cache_seqlens)
    return _dense(q_nope, q_pe, *keys, (head_dim_v, softmax_scale, causal), tile_scheduler_metadata)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    *,
    fp8_products: bool = False,
) -> tuple[Tensor, Tensor]:
    """With an FP8 cache, and 16-bit or e4m3 queries.

    A scale applies only to what is FP8. It is one float; or [batch], which takes a call a request.
    `fp8_products` allows faster and less accurate products of e4m3 queries and keys.
    """
    keys = (k_cache, block_table, cache_seqlens)
    return _dense(
        q,
        None,
        *keys,
        (head_dim_v, softmax_scale, causal),
        tile_scheduler_metadata,
        descale_q,
        descale_k,
        fp8_products,
    )


def flash_mla_with_kvcache_fp8_with_cat(
    q_nope: Tensor,
    q_pe: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    *,
    fp8_products: bool = False,
) -> tuple[Tensor, Tensor]:
    """The same, with the queries in two tensors."""
    keys = (k_cache, block_table, cache_seqlens)
    return _dense(
        q_nope,
        q_pe,
        *keys,
        (head_dim_v, softmax_scale, causal),
        tile_scheduler_metadata,
        descale_q,
        descale_k,
        fp8_products,
    )


def flash_mla_with_kvcache_quantization(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Tensor | None = None,
    kv_cache_dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With a cache of "fp8_e5m2" or "fp8_e4m3", which may be given as bytes, and its one scale."""
    keys = (_typed(k_cache, kv_cache_dtype), block_table, cache_seqlens)
    return _dense(
        q, None, *keys, (head_dim_v, softmax_scale, causal), tile_scheduler_metadata, None, k_scale
    )


def flash_mla_with_kvcache_quantization_q_nope_pe(
    q_nope: Tensor,
    q_pe: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Tensor | None = None,
    kv_cache_dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The same, with the queries in two tensors."""
    keys = (_typed(k_cache, kv_cache_dtype), block_table, cache_seqlens)
    return _dense(
        q_nope,
        q_pe,
        *keys,
        (head_dim_v, softmax_scale, causal),
        tile_scheduler_metadata,
        None,
        k_scale,
    )
