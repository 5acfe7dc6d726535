"""The dense decode variants of Hygon's port. All return what flash_mla_with_kvcache does."""

from __future__ import annotations

import torch
from torch import Tensor

from ..tensors._operator import given
from ._decode import Schedule, decode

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


def flash_mla_with_kvcache_q_nope_pe(
    q_nope: Tensor,
    q_pe: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Schedule,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> tuple[Tensor, Tensor]:
    """With the latent and RoPE parts of the queries in two tensors."""
    inputs = given(
        q=q_nope, cache=k_cache, page_table=block_table, kv_lens=cache_seqlens, q_rope=q_pe
    )
    return decode(inputs, head_dim_v, tile_scheduler_metadata, softmax_scale, causal)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Schedule,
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
    inputs = given(
        q=q,
        cache=k_cache,
        page_table=block_table,
        kv_lens=cache_seqlens,
        q_scale=descale_q,
        cache_scale=descale_k,
        products="fp8" if fp8_products else None,
    )
    return decode(inputs, head_dim_v, tile_scheduler_metadata, softmax_scale, causal)


def flash_mla_with_kvcache_fp8_with_cat(
    q_nope: Tensor,
    q_pe: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Schedule,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    *,
    fp8_products: bool = False,
) -> tuple[Tensor, Tensor]:
    """The same, with the queries in two tensors."""
    inputs = given(
        q=q_nope,
        cache=k_cache,
        page_table=block_table,
        kv_lens=cache_seqlens,
        q_rope=q_pe,
        q_scale=descale_q,
        cache_scale=descale_k,
        products="fp8" if fp8_products else None,
    )
    return decode(inputs, head_dim_v, tile_scheduler_metadata, softmax_scale, causal)


def flash_mla_with_kvcache_quantization(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Schedule,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Tensor | None = None,
    kv_cache_dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """With a cache of "fp8_e5m2" or "fp8_e4m3", which may be given as bytes, and its one scale."""
    inputs = given(
        q=q,
        cache=_typed(k_cache, kv_cache_dtype),
        page_table=block_table,
        kv_lens=cache_seqlens,
        cache_scale=k_scale,
    )
    return decode(inputs, head_dim_v, tile_scheduler_metadata, softmax_scale, causal)


def flash_mla_with_kvcache_quantization_q_nope_pe(
    q_nope: Tensor,
    q_pe: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Schedule,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    k_scale: Tensor | None = None,
    kv_cache_dtype: str | None = None,
) -> tuple[Tensor, Tensor]:
    """The same, with the queries in two tensors."""
    inputs = given(
        q=q_nope,
        cache=_typed(k_cache, kv_cache_dtype),
        page_table=block_table,
        kv_lens=cache_seqlens,
        q_rope=q_pe,
        cache_scale=k_scale,
    )
    return decode(inputs, head_dim_v, tile_scheduler_metadata, softmax_scale, causal)
