"""Dense and sparse decode.

Describing a call takes Python far longer than a GPU takes to run a short one. So each thread keeps
its descriptions by the layout of their tensors, and a later call only puts in its addresses.
"""

from __future__ import annotations

import ctypes
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._abi import EmptyLse, Mask, Products, SecondCache, Selection, Strides
from .._struct import Struct
from ..tensors import HALVES, Call, current_stream, refuse_autograd, strides_of
from ._common import attention_args, select
from ._plan import FlashMLASchedMeta, plan_for

_QUERY_TYPES = (*HALVES, torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_EXTRA = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
_MOST_KEPT = 1024

Inputs = dict[str, Any]  # the tensors of a call, by name
Options = tuple[int, float | None, bool]  # head_dim_v, softmax_scale, causal


class _Description:
    def __init__(self, inputs: Inputs, options: Options, fp8_products: bool) -> None:
        self._inputs = inputs
        self.call = Call(getattr(inputs["q"], "device", torch.device("cpu")))
        self._bindings: list[tuple[Struct, str, str]] = []
        self._describe_queries(*options)
        args = self._args
        args.products = Products.FP8 if fp8_products else Products.EXACT
        self._config: tuple[object, ...] = (
            args.batch,
            args.q_len,
            args.heads,
            self._cache.kv_heads,
        )
        self._array(args, "sinks", "attn_sink", args.heads, torch.float32)
        if inputs.get("indices") is None:
            self._describe_pages()
        else:
            self._describe_lists()
        self._needs = None if 0 in self._out_shape else self.call.context.decode_query(args)
        self._inputs = {}

    def _bind(self, struct: Struct, field: str, name: str) -> None:
        """Notes that a field holds the address of an input."""
        if getattr(struct, field):
            self._bindings.append((struct, field, name))

    def _set(
        self, struct: Struct, field: str, name: str, find: Callable[..., int], *how: Any
    ) -> None:
        setattr(struct, field, find(name, self._inputs.get(name), *how))
        self._bind(struct, field, name)

    def _array(self, struct: Struct, field: str, name: str, *how: Any) -> None:
        self._set(struct, field, name, self.call.array, *how)

    def _describe_queries(self, d_v: int, softmax_scale: float | None, causal: bool) -> None:
        call, inputs = self.call, self._inputs
        q, q_rope = call.rows("q", inputs["q"], (None,) * 4, _QUERY_TYPES), inputs.get("q_pe")
        batch, q_len, heads, d_qk = q.shape
        if q_rope is not None:
            q_rope = call.rows("q_pe", q_rope, (batch, q_len, heads, None), (q.dtype,))
            d_qk += q_rope.shape[3]
        self._cache = cache = call.cache("k_cache", inputs["k_cache"], d_qk, d_v)
        if not 0 < d_v <= d_qk:
            raise ValueError(f"head_dim_v is {d_v}; it must be 1 to {d_qk}")

        types = (q.dtype, inputs["k_cache"].dtype, torch.bfloat16)
        self._out_type = next(each for each in types if each in HALVES)
        self._out_shape, self._lse_shape = (batch, q_len, heads, d_v), (batch, heads, q_len)
        self._args = args = attention_args(q, self._out_type, softmax_scale, causal)
        args.batch, args.q_len, args.cache = batch, q_len, ctypes.pointer(cache)
        args.lse_strides = Strides(request=heads * q_len, token=1, head=q_len)
        args.empty_lse = EmptyLse.POSITIVE
        if q_rope is not None and q_rope.shape[3] > 0:
            cache.d_rope = q_rope.shape[3]
            args.q_rope, args.q_rope_strides = q_rope.data_ptr(), strides_of(q_rope)
        self._bind(args, "q", "q")
        self._bind(args, "q_rope", "q_pe")
        self._bind(cache, "data", "k_cache")
        if types[0] not in HALVES:
            self._set(args, "q_scale", "the scale of q", call.scale)
        if types[1] not in HALVES:
            self._set(cache, "scale", "the scale of k_cache", call.scale)

    def _describe_pages(self) -> None:
        call, args, inputs = self.call, self._args, self._inputs
        for name in ("topk_length", *_EXTRA):
            if inputs.get(name) is not None:
                raise ValueError(f"indices is None; it is required with {name}")
        table = call.rows("block_table", inputs["block_table"], (args.batch, None), (torch.int32,))
        args.page_table, args.page_table_len = table.data_ptr(), table.shape[1]
        args.page_table_stride = table.stride(0) if args.batch > 1 else 0
        self._bind(args, "page_table", "block_table")
        lengths = call.rows("cache_seqlens", inputs["cache_seqlens"], (args.batch,), (torch.int32,))
        args.kv_lens = lengths.data_ptr()
        self._bind(args, "kv_lens", "cache_seqlens")
        if table.numel() == 0 or self._cache.num_pages == 0:
            # The library wants pages, unless it is given empty lists.
            args.selection, args.mask = ctypes.pointer(Selection()), Mask.NONE

    def _describe_lists(self) -> None:
        call, args, inputs = self.call, self._args, self._inputs
        if args.mask != Mask.NONE:
            raise ValueError("causal is True; it must be False with indices, which have no order")

        def lists(cache: Any, indices: str, lengths: str) -> Any:
            selection = select(call, cache, indices, inputs[indices], (args.batch, args.q_len))
            self._bind(selection, "indices", indices)
            self._array(selection, "lengths", lengths, args.batch)
            self._config += (selection.topk,)
            return ctypes.pointer(selection)

        args.selection = lists(self._cache, "indices", "topk_length")
        if any(inputs[name] is not None for name in _EXTRA):
            name, *others = _EXTRA
            cache = call.cache(name, inputs[name], self._cache.d_qk, self._cache.d_v)
            self._bind(cache, "data", name)
            second = SecondCache(cache=ctypes.pointer(cache), selection=lists(cache, *others))
            args.second = ctypes.pointer(second)

    def point_at(self, inputs: Inputs) -> None:
        for struct, field, name in self._bindings:
            setattr(struct, field, inputs[name].data_ptr())

    def _write_plan(self, plan: Tensor) -> None:
        self._args.plan, self._args.plan_bytes = plan.data_ptr(), plan.nbytes
        self.call.context.get_sched_meta(self._args, current_stream(plan.device))

    def run(self, meta: FlashMLASchedMeta) -> tuple[Tensor, Tensor]:
        args, needs, device = self._args, self._needs, self.call.device
        out = torch.empty(self._out_shape, dtype=self._out_type, device=device)
        lse = torch.empty(self._lse_shape, dtype=torch.float32, device=device)
        if needs is None:
            return out, lse
        workspace = torch.empty(needs.workspace_bytes, dtype=torch.uint8, device=device)
        args.out, args.lse = out.data_ptr(), lse.data_ptr()
        args.workspace, args.workspace_bytes = workspace.data_ptr(), needs.workspace_bytes

        stream = current_stream(device)
        plan = plan_for(meta, device, stream, self._config, needs.plan_bytes, self._write_plan)
        args.plan, args.plan_bytes = plan.data_ptr(), plan.nbytes
        self.call.context.decode(args, stream)
        return out, lse


class _Kept(threading.local):
    def __init__(self) -> None:
        self.descriptions: dict[object, _Description] = {}


_kept = _Kept()


def decode(
    inputs: Inputs, options: Options, meta: FlashMLASchedMeta, fp8_products: bool = False
) -> tuple[Tensor, Tensor]:
    if not isinstance(meta, FlashMLASchedMeta):
        kind = type(meta).__name__
        raise TypeError(f"tile_scheduler_metadata is a {kind}; get one from get_mla_metadata")
    refuse_autograd(inputs)
    # An option may be a tensor, which hashes by its identity and can change in place.
    d_v, scale, causal = options
    options = (operator.index(d_v), None if scale is None else float(scale), bool(causal))
    layouts = [
        (name, x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else (name,)
        for name, x in inputs.items()
        if x is not None
    ]
    key, kept = (options, bool(fp8_products), torch.get_num_threads(), *layouts), _kept.descriptions
    description = kept.get(key)
    if description is None:
        description = _Description(inputs, options, fp8_products)
        if len(kept) == _MOST_KEPT:
            kept.clear()
        if not description.call.holds_copies():
            kept[key] = description
    else:
        description.point_at(inputs)
    return description.run(meta)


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
    inputs = {
        "q": q,
        "k_cache": k_cache,
        "block_table": block_table,
        "cache_seqlens": cache_seqlens,
        "indices": indices,
        "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache,
        "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length,
        "extra_topk_length": extra_topk_length,
    }
    return decode(inputs, (head_dim_v, softmax_scale, causal), tile_scheduler_metadata)
