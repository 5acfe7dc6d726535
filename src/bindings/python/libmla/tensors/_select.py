"""Token selection, and the top-k that it ends with."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import pointer
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from .._abi import Expansion, Format, IndexKind, Mask, Products, SelectArgs, TopkArgs
from ._description import E4M3, FLOAT32, INT32, Description, Inputs, Launch, do_nothing
from ._operator import Operator, given, require_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _ListOptions(TypedDict, total=False):
    out: Tensor | None  # [rows, topk] of int32
    counts: Tensor | None  # [rows] of int32


class TopkOptions(_ListOptions, total=False):
    lengths: Tensor | None  # [rows], the scores of each row that count


class SelectOptions(_ListOptions, total=False):
    """Those that decode also has mean the same here."""

    kv_lens: Tensor | None
    page_table: Tensor | None
    page_offsets: Tensor | None
    q_offsets: Tensor | None
    cache_format: str | None
    cache_fnuz: bool | None
    causal: bool | None
    by_position: bool | None
    products: str | None
    kernel: str | None
    max_kv_len: int | None  # the longest request; default: what the page table has room for
    scores: Tensor | None  # [tokens, max_kv_len] of float32; written only if it is given

    q_scales: Tensor | None  # [tokens, heads, 1] of int32: four e8m0 codes, for q of e2m1 in uint8
    ratio: int | None  # the tokens that a key stands for; kv_lens still counts tokens
    expand: str | None  # "tokens" or "with_tail": the lists name those tokens, by position
    starts: Tensor | None  # [tokens], the first key that each sees
    ends: Tensor | None  # [tokens], the first later key that it does not
    keep_first: int | None  # a token's first keys that are always chosen
    keep_last: int | None
    block_size: int | None
    best_blocks: Tensor | None  # [tokens, blocks]; written only if it is given
    candidates: Tensor | None  # [tokens, blocks], the blocks to choose from


def _list_size(inputs: Inputs) -> int:
    ratio: int = inputs.get("ratio", 1)
    expand = inputs.get("expand", "none").lower()
    keys: int = inputs["topk"]
    return keys if expand == "none" else keys * ratio + (ratio - 1 if expand == "with_tail" else 0)


def _lists(call: Description, args: Any, rows: Sequence[int]) -> None:
    args.topk = call.positive("topk")
    args.indices_stride = call.table(args, "indices", "out", (*rows, _list_size(call.inputs)))
    call.packed(args, "counts", "counts", rows)


def _choice(call: Description, args: SelectArgs) -> None:
    """Describes which keys each token may choose, and which it must."""
    inputs = call.inputs
    args.ratio, args.expand = (
        call.positive("ratio"),
        call.choice("expand", Expansion),
    )
    args.keep_first, args.keep_last = inputs.get("keep_first", 0), inputs.get("keep_last", 0)
    args.block_size = call.positive("block_size")
    for name in ("starts", "ends"):
        call.packed(args, name, name, call.for_tokens())
    for name in ("best_blocks", "candidates"):
        if name in inputs:
            call.packed(args, name, name, call.for_tokens(None))
            args.blocks = inputs[name].shape[-1]


def _describe_topk(call: Description) -> Launch:
    args, context = TopkArgs(), call.context
    shape = (None,) * max(call.ndim("scores"), 1)
    args.scores_stride = call.table(args, "scores", "scores", shape, FLOAT32)
    rows = call.inputs["scores"].shape[:-1]
    args.rows, args.len = rows.numel(), call.inputs["scores"].shape[-1]
    call.packed(args, "lengths", "lengths", rows)
    _lists(call, args, rows)
    return (lambda _, stream: context.topk(args, stream)) if args.rows else do_nothing


def _describe_select(call: Description) -> Launch:
    inputs, args, context = call.inputs, SelectArgs(), call.context
    is_e2m1 = "q_scales" in inputs
    q = call.queries(args, (torch.uint8,) if is_e2m1 else (torch.bfloat16, *E4M3))
    if is_e2m1:
        scales = call.tensor("q_scales", (*q.shape[:-1], 1), INT32)
        scales = scales.as_strided(scales.shape, (*scales.stride()[:-1], 1)).view(torch.uint8)
        call.strided(args, "q_scales", "q_scales_strides", "q_scales", call.by_request(scales))
        args.q_format = Format.E2M1
    weights = call.check("weights", inputs.get("weights"), q.shape[:-1], FLOAT32)
    call.per_head(args, "weights", "weights", weights)
    args.cache = pointer(call.paged_cache("cache", q.shape[-1] * (2 if is_e2m1 else 1)))
    call.pages(args, args.batch)
    call.lengths(args, args.batch)
    _lists(call, args, q.shape[:-2])
    _choice(call, args)
    args.max_kv_len, args.kernel = call.positive("max_kv_len"), call.kernel()
    if "scores" in inputs:
        shape = call.for_tokens(args.max_kv_len or None)
        args.scores_stride = call.table(args, "scores", "scores", shape, FLOAT32)
        args.max_kv_len = inputs["scores"].shape[-1]
    args.mask = Mask.CAUSAL if inputs.get("causal") else Mask.NONE
    args.kind = IndexKind.POSITION if inputs.get("by_position") or args.expand else IndexKind.SLOT
    args.products = call.choice("products", Products)
    if q.shape[:-2].numel() == 0:
        return do_nothing
    return call.with_workspace(args, context.select_query, context.select)


def _allocate(name: str, row_axes: int, inputs: Inputs) -> None:
    """A list is chosen from the last `row_axes` axes of the named input."""
    require_tensor(name, inputs.get(name), row_axes)
    first = inputs[name]
    rows = first.shape[:-row_axes]
    if "out" not in inputs:
        inputs["out"] = first.new_empty((*rows, max(_list_size(inputs), 0)), dtype=torch.int32)
    if "counts" not in inputs:
        inputs["counts"] = first.new_empty(rows, dtype=torch.int32)


_topk = Operator(
    "topk",
    {"scores": Tensor, "topk": int},
    TopkOptions,
    ["out", "counts"],
    _describe_topk,
    lambda inputs: _allocate("scores", 1, inputs),
)
_select = Operator(
    "select",
    {"q": Tensor, "weights": Tensor, "cache": Tensor, "topk": int},
    SelectOptions,
    ["out", "counts", "scores", "best_blocks"],
    _describe_select,
    lambda inputs: _allocate("q", 2, inputs),
)


def topk(scores: Tensor, topk: int, **options: Unpack[TopkOptions]) -> tuple[Tensor, Tensor]:
    """Lists the positions of the largest float32 scores along the last axis.

    Returns the lists, in order of position and padded with -1, and their lengths.
    """
    results = _topk(scores, given(options, scores=scores, topk=topk))
    return results["out"], results["counts"]


def select(
    q: Tensor, weights: Tensor, cache: Tensor, topk: int, **options: Unpack[SelectOptions]
) -> tuple[Tensor, Tensor]:
    """Lists the keys that score highest for each token, as DeepSeek's indexer does.

    q is as in decode, with rows of 128, and `weights` is [tokens, heads] of float32. `page_table`
    and `kv_lens` are required. Returns what attention takes as `indices` and `topk_lengths`.
    """
    results = _select(q, given(options, q=q, weights=weights, cache=cache, topk=topk))
    return results["out"], results["counts"]
