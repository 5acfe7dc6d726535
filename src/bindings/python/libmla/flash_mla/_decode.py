"""Dense and sparse decode."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from .._abi import Cache, EmptyLse, Mask, SecondCache, Selection, Strides
from ..tensors import HALVES, Call, strides_of
from ._common import attention_args, select

_QUERY_TYPES = (*HALVES, torch.float8_e4m3fn, torch.float8_e4m3fnuz)


@dataclass
class FlashMLASchedMeta:
    """A step's plan. The first call that is given it makes it, and the other layers reuse it.

    One made for other lengths costs speed, never correctness. It serves one stream at a time.
    """

    have_initialized: bool = False
    config: tuple[object, ...] | None = None  # the shapes that it was made for
    tile_scheduler_metadata: Tensor | None = None
    num_splits: None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """An empty plan. The arguments of the older form are accepted, and not needed."""
    return FlashMLASchedMeta(), None


class Decode:
    """A call, from its queries and cache. Say where the keys are, and run it."""

    def __init__(
        self,
        q: Tensor,
        q_rope: Tensor | None,
        k_cache: Tensor,
        head_dim_v: int,
        softmax_scale: float | None,
        causal: bool,
    ) -> None:
        self.call = call = Call(q.device)
        q = call.rows("q", q, (None,) * 4, _QUERY_TYPES)
        batch, q_len, heads, d_qk = q.shape
        if q_rope is not None:
            q_rope = call.rows("q_pe", q_rope, (batch, q_len, heads, None), (q.dtype,))
            d_qk += q_rope.shape[3]
        self.cache: Cache = call.cache("k_cache", k_cache, d_qk, head_dim_v)
        if not 0 < head_dim_v <= d_qk:
            raise ValueError(f"head_dim_v is {head_dim_v}; it must be 1 to {d_qk}")

        dtype = next(each for each in (q.dtype, k_cache.dtype, torch.bfloat16) if each in HALVES)
        self.out = q.new_empty((batch, q_len, heads, head_dim_v), dtype=dtype)
        self.lse = q.new_empty((batch, heads, q_len), dtype=torch.float32)
        self.args = args = attention_args(q, self.out, softmax_scale, causal)
        args.batch, args.q_len = batch, q_len
        args.cache = ctypes.pointer(self.cache)
        args.lse = self.lse.data_ptr()
        args.lse_strides = Strides(request=heads * q_len, token=1, head=q_len)
        args.empty_lse = EmptyLse.POSITIVE
        if q_rope is not None and q_rope.shape[3] > 0:
            self.cache.d_rope = q_rope.shape[3]
            args.q_rope, args.q_rope_strides = q_rope.data_ptr(), strides_of(q_rope)

    def use_pages(self, block_table: Tensor | None, cache_seqlens: Tensor | None) -> None:
        call, args = self.call, self.args
        table = call.rows("block_table", block_table, (args.batch, None), (torch.int32,))
        args.page_table, args.page_table_len = table.data_ptr(), table.shape[1]
        args.page_table_stride = table.stride(0) if args.batch > 1 else 0
        args.kv_lens = call.rows(
            "cache_seqlens", cache_seqlens, (args.batch,), (torch.int32,)
        ).data_ptr()
        if table.numel() == 0 or self.cache.num_pages == 0:
            # The library wants pages, unless it is given empty lists.
            args.selection, args.mask = ctypes.pointer(Selection()), Mask.NONE

    def run(self, meta: FlashMLASchedMeta, topk: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
        if not isinstance(meta, FlashMLASchedMeta):
            kind = type(meta).__name__
            raise TypeError(f"tile_scheduler_metadata is a {kind}; get one from get_mla_metadata")
        if self.out.numel() == 0:
            return self.out, self.lse
        call, args = self.call, self.args
        needs = call.context.decode_query(args)
        args.workspace, args.workspace_bytes = (
            call.scratch(needs.workspace_bytes),
            needs.workspace_bytes,
        )

        # Captured graphs may hold the address of a plan, so a new one goes in the same place.
        plan = meta.tile_scheduler_metadata
        if plan is None or plan.device != call.device:
            plan = self.out.new_empty(needs.plan_bytes, dtype=torch.uint8)
            meta.tile_scheduler_metadata, meta.have_initialized = plan, False
        args.plan, args.plan_bytes = plan.data_ptr(), plan.nbytes
        config = (args.batch, args.q_len, args.heads, self.cache.kv_heads, needs.kernel, *topk)
        if not meta.have_initialized or meta.config != config:
            call.context.get_sched_meta(args, call.stream)
            meta.have_initialized, meta.config = True, config
        call.context.decode(args, call.stream)
        return self.out, self.lse


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends q, [batch, q_len, heads, d_qk], to a cache of [pages, page_size, kv_heads, row].

    The keys are those of `block_table`, [batch, pages], and `cache_seqlens`, [batch]; or else the
    slots in `indices`, [batch, q_len, topk], with any in the extra cache. List lengths are [batch],
    and `attn_sink` is [heads]. The cache's type and row give its format, so `is_fp8_kvcache` goes
    unused, as does `num_splits`.

    Returns out, [batch, q_len, heads, head_dim_v], and the LSE, [batch, heads, q_len], which is +inf
    for a row that sees no key.
    """
    decode = Decode(q, None, k_cache, head_dim_v, softmax_scale, causal)
    call, args = decode.call, decode.args
    args.sinks = call.array("attn_sink", attn_sink, args.heads, torch.float32)
    has_extra = any(
        x is not None for x in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    )
    if indices is None:
        if has_extra or topk_length is not None:
            raise ValueError("indices is None; it is required with topk_length or an extra cache")
        decode.use_pages(block_table, cache_seqlens)
        return decode.run(tile_scheduler_metadata)

    if causal:
        raise ValueError("causal is True; it must be False with indices, which have no order")
    shape = (args.batch, args.q_len)
    lengths = call.array("topk_length", topk_length, args.batch)
    args.selection = select(call, decode.cache, "indices", indices, shape, lengths)
    topk = [args.selection[0].topk]
    if has_extra:
        cache = call.cache("extra_k_cache", extra_k_cache, decode.cache.d_qk, head_dim_v)
        lengths = call.array("extra_topk_length", extra_topk_length, args.batch)
        lists = select(
            call, cache, "extra_indices_in_kvcache", extra_indices_in_kvcache, shape, lengths
        )
        args.second = ctypes.pointer(SecondCache(cache=ctypes.pointer(cache), selection=lists))
        topk.append(lists[0].topk)
    return decode.run(tile_scheduler_metadata, tuple(topk))
