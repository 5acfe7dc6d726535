"""Turns the inputs of decode and prefill into mla_attention_args."""

from __future__ import annotations

import math
from ctypes import pointer
from typing import Any

import torch

from .._abi import (
    AttentionArgs,
    Bias,
    BlockLists,
    Cache,
    EmptyLse,
    IndexKind,
    Keys,
    Mask,
    Partition,
    Products,
    Rounding,
    SecondCache,
    Selection,
    SharedPrefix,
)
from ._call import HALVES
from ._description import (
    E4M3,
    FLOAT32,
    INT32,
    Description,
    Inputs,
    Launch,
    do_nothing,
    format_of,
)

# An option that would otherwise be ignored, and one that it needs.
_NEEDS = {
    **dict.fromkeys(["k_rope", "v", "kv_offsets"], "k"),
    **dict.fromkeys(["page_table", "page_offsets", "indices", "cache_rope"], "cache"),
    **dict.fromkeys(["topk_lengths", "request_topk_lengths"], "indices"),
    **dict.fromkeys(["second_topk_lengths", "second_request_topk_lengths"], "second_indices"),
    **dict.fromkeys(["block_counts", "block_sizes"], "block_indices"),
    **dict.fromkeys(["partition_rank", "partition_run", "total_lens"], "partition_ranks"),
    "second_indices": "second_cache",
    "second_cache_rope": "second_cache",
    "second_ratio": "second_cache",
    "partition_ranks": "partition_rank",
    "prefix_lens": "prefix_offsets",
    "prefix_offsets": "prefix_lens",
}


def default_d_v(d_qk: int) -> int:
    return min(d_qk, 1024 if d_qk > 576 else 512)


def _selection(
    call: Description, pages: Any, cache: Cache, batch: int, prefix: str, is_decode: bool
) -> Selection:
    """`pages` is the struct that takes the page table, if the lists hold positions."""
    selection, by_request = Selection(), f"{prefix}request_topk_lengths"
    if by_request in call.inputs and not is_decode:
        raise ValueError(f"prefill takes {prefix}topk_lengths, and not {by_request}")
    if cache.num_pages == 0:
        return selection
    selection.topk = call.index_lists(selection, f"{prefix}indices")
    call.packed(selection, "token_lengths", f"{prefix}topk_lengths", call.for_tokens())
    call.packed(selection, "lengths", by_request, (batch,))
    if call.inputs.get(f"{prefix}by_position"):
        selection.kind = IndexKind.POSITION
        call.pages(pages, batch, prefix)
        call.lengths(pages, batch, prefix)
    return selection


def _cached_keys(
    call: Description, args: AttentionArgs, d_qk: int, d_rope: int, is_decode: bool
) -> int:
    """Returns d_v."""
    inputs = call.inputs
    d_v: int = inputs.get("d_v", default_d_v(d_qk))
    cache = call.paged_cache("cache", d_qk, d_v, d_rope)
    if not 0 < d_v <= d_qk:
        raise ValueError(f"d_v is {d_v}; it must be 1 to {d_qk}")
    args.cache = pointer(cache)
    if "indices" in inputs:
        args.selection = pointer(_selection(call, args, cache, args.batch, "", is_decode))
    else:
        call.pages(args, args.batch)
        call.lengths(args, args.batch)
        if args.page_table_len == 0 or cache.num_pages == 0:
            # The library wants pages, unless it is given empty lists.
            args.selection, args.mask = pointer(Selection()), Mask.NONE
    if "second_cache" in inputs:
        cache = call.paged_cache("second_cache", d_qk, d_v, cache.d_rope)
        second = SecondCache(cache=pointer(cache), ratio=call.positive("second_ratio"))
        if "indices" in inputs or "second_indices" in inputs:
            selection = _selection(call, second, cache, args.batch, "second_", is_decode)
            second.selection = pointer(selection)
        else:
            call.pages(second, args.batch, "second_")
            call.lengths(second, args.batch, "second_")
        args.second = pointer(second)
    return d_v


def _plain_keys(call: Description, args: AttentionArgs, d_qk: int, d_rope: int) -> int:
    """Returns d_v."""
    if "cache" in call.inputs:
        raise ValueError("cache and k are both given; the keys must be in one of them")
    is_flat = "kv_offsets" in call.inputs or call.ndim("k") == 3
    rows = (None,) if is_flat else (args.batch, None)
    rope_width = call.inputs["k_rope"].shape[-1] if call.ndim("k_rope") > 0 else 0
    k = call.tensor("k", (*rows, None, d_qk - rope_width), HALVES)
    v = call.tensor("v", (*k.shape[:-1], None), (k.dtype,))
    keys = Keys(format=format_of(k), kv_heads=k.shape[-2], d_qk=d_qk, d_v=v.shape[-1])
    keys.d_rope = d_rope or rope_width
    keys.tokens, keys.kv_len = (len(k), 0) if is_flat else (0, k.shape[1])
    call.strided(keys, "k", "k_strides", "k", k)
    call.strided(keys, "v", "v_strides", "v", v)
    if rope_width > 0:
        rope = call.tensor("k_rope", (*k.shape[:-2], None, keys.d_rope), (k.dtype,))
        keys.rope_heads = rope.shape[-2]
        call.strided(keys, "k_rope", "k_rope_strides", "k_rope", rope)
    call.packed(keys, "offsets", "kv_offsets", (args.batch + 1,))
    call.packed(args, "kv_lens", "kv_lens", (args.batch,))
    args.keys = pointer(keys)
    return keys.d_v


def _masks(call: Description, args: AttentionArgs) -> None:
    inputs = call.inputs
    is_top_left = inputs.get("top_left")
    if "window_left" in inputs or "window_right" in inputs:
        args.mask = Mask.WINDOW_TOP_LEFT if is_top_left else Mask.WINDOW
        args.window_left = inputs.get("window_left", -1)
        args.window_right = 0 if inputs.get("causal") else inputs.get("window_right", -1)
    elif inputs.get("causal"):
        args.mask = Mask.CAUSAL_TOP_LEFT if is_top_left else Mask.CAUSAL
    call.packed(args, "tree_mask", "tree_mask", call.for_tokens(), (torch.int64,))
    call.packed(args, "kv_starts", "kv_starts", (args.batch,))
    if "partition_ranks" in inputs:
        partition = Partition(ranks=inputs["partition_ranks"], rank=inputs["partition_rank"])
        partition.run = call.positive("partition_run")
        call.packed(partition, "total_lens", "total_lens", (args.batch,))
        args.partition = pointer(partition)
    if "bias" in inputs:
        values = call.check("bias", inputs["bias"], (None,) * 4, (torch.float32, *HALVES))
        # An axis that is broadcast becomes one of size 1, so that the bias is not copied.
        values = values[tuple(slice(None if step else 1) for step in values.stride()[:3])]
        bias = Bias(format=format_of(values))
        bias.batch, bias.q_len, bias.heads, bias.kv_len = values.shape
        call.strided(bias, "data", "strides", "bias", values)
        args.bias = pointer(bias)
    if "block_indices" in inputs:
        shape = (args.batch, args.heads, None, None)
        lists = call.check("block_indices", inputs["block_indices"], shape, INT32)
        blocks = BlockLists(q_blocks=lists.shape[2], list_size=lists.shape[3])
        call.packed(blocks, "indices", "block_indices", lists.shape)
        call.packed(blocks, "counts", "block_counts", lists.shape[:3])
        if "block_sizes" in inputs:
            sizes = (args.batch, None) if call.ndim("block_sizes") == 2 else (None,)
            blocks.sizes_stride = call.table(blocks, "sizes", "block_sizes", sizes)
            blocks.kv_blocks = inputs["block_sizes"].shape[-1]
        args.blocks = pointer(blocks)


def _results(call: Description, args: AttentionArgs, d_v: int) -> None:
    inputs = call.inputs
    out = call.tensor("out", call.for_tokens(args.heads, d_v), (*HALVES, *FLOAT32))
    args.out_format, args.out_rounding = format_of(out), call.choice("rounding", Rounding)
    call.strided(args, "out", "out_strides", "out", call.by_request(out))
    for name in ("lse", "max_logits"):
        if name in inputs:
            is_swapped = name == "lse" and inputs.get("transposed_lse") and call.ndim(name) > 1
            values = inputs[name].mT if is_swapped else inputs[name]
            call.per_head(args, name, name, call.check(name, values, out.shape[:-1], FLOAT32))
    args.empty_lse = EmptyLse.POSITIVE if inputs.get("positive_empty_lse") else EmptyLse.NEGATIVE


def _see_no_keys(inputs: Inputs, stream: int) -> None:
    inputs["out"].zero_()
    empty_lse = math.inf if inputs.get("positive_empty_lse") else -math.inf
    for name, value in (("lse", empty_lse), ("max_logits", -math.inf)):
        if name in inputs:
            inputs[name].fill_(value)


def attention_args(call: Description, is_decode: bool) -> AttentionArgs:
    inputs, args = call.inputs, AttentionArgs()
    for name, needed in _NEEDS.items():
        if name in inputs and needed not in inputs:
            raise ValueError(f"{needed} is None; it is required with {name}")
    q, d_rope = call.queries(args, (*HALVES, *E4M3, *FLOAT32)), 0
    if "q_rope" in inputs:
        rope = call.tensor("q_rope", call.for_tokens(args.heads, None), (q.dtype,))
        if (d_rope := rope.shape[-1]) > 0:
            call.strided(args, "q_rope", "q_rope_strides", "q_rope", call.by_request(rope))
    if q.dtype in E4M3:
        call.factor(args, "q_scale", "q_scale")
    _masks(call, args)
    if "k" in inputs:
        d_v = _plain_keys(call, args, q.shape[-1] + d_rope, d_rope)
    else:
        d_v = _cached_keys(call, args, q.shape[-1] + d_rope, d_rope, is_decode)
    if "prefix_offsets" in inputs:
        prefix = SharedPrefix()
        prefix.groups = call.groups(prefix, "offsets", "prefix_offsets")
        call.packed(prefix, "lengths", "prefix_lens", (prefix.groups,))
        args.prefix = pointer(prefix)
    call.packed(args, "sinks", "sinks", (args.heads,), FLOAT32)
    args.softmax_scale, args.kernel = call.positive("softmax_scale"), call.kernel()
    args.batch_invariant = bool(inputs.get("batch_invariant"))
    args.softcap = call.positive("softcap")
    args.products = call.choice("products", Products)
    _results(call, args, d_v)
    return args


def _describe(call: Description, is_decode: bool) -> Launch:
    inputs, context, args = call.inputs, call.context, attention_args(call, is_decode)
    if inputs["out"].numel() == 0:
        return do_nothing
    if "k" in inputs and inputs["k"].numel() == 0:
        return _see_no_keys
    if not is_decode:
        return call.with_workspace(args, context.prefill_query, context.prefill)

    plan = "new_plan" if "new_plan" in inputs else "plan"
    call.packed(args, "plan", plan, (None,), (torch.uint8,))
    args.plan_bytes = len(inputs.get(plan, ()))

    def plan_and_decode(args: AttentionArgs, stream: int) -> None:
        context.get_sched_meta(args, stream)
        context.decode(args, stream)

    run = plan_and_decode if plan == "new_plan" else context.decode
    return call.with_workspace(args, context.decode_query, run)


def describe_decode(call: Description) -> Launch:
    return _describe(call, is_decode=True)


def describe_prefill(call: Description) -> Launch:
    return _describe(call, is_decode=False)
