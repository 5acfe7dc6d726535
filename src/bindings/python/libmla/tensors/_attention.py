"""Decode and prefill."""

from __future__ import annotations

from ctypes import pointer
from functools import cache as remembered
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._abi import AttentionArgs, Cache, Format
from ._attention_args import default_d_v, describe_decode, describe_prefill
from ._cache import CacheOptions
from ._call import context_for
from ._description import E4M3, Inputs
from ._operator import Operator, given, require_tensor
from ._prefill_backward import with_backward

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AttentionOptions(CacheOptions, total=False):
    """Integer tensors are int32. `tokens` stands for q's axes before its heads."""

    q_offsets: Tensor | None  # [batch + 1]: request r has the tokens [r] to [r + 1] of a flat q
    q_rope: Tensor | None  # [tokens, heads, d_rope], the queries' last values, if q lacks them
    q_scale: Tensor | None  # one float32; 16-bit queries ignore it
    softmax_scale: float | None  # default 1 / sqrt(d_qk)
    softcap: float | None  # a logit x becomes softcap * tanh(x / softcap), before any bias
    sinks: Tensor | None  # [heads] of float32

    # Keys in a cache.
    d_v: int | None  # a key's first values, which are its value; the default is mla_cache's
    kv_lens: Tensor | None  # [batch], the new tokens included
    kv_starts: Tensor | None  # [batch], keys to skip at the start of each request
    page_table: Tensor | None  # [batch, pages], or flat with page_offsets
    page_offsets: Tensor | None  # [batch + 1]
    prefix_offsets: Tensor | None  # [groups + 1]: consecutive requests that share their first keys
    prefix_lens: Tensor | None  # [groups]

    # Keys in no cache: [batch, keys, kv_heads, width], or [keys, kv_heads, width] with kv_offsets.
    k: Tensor | None
    k_rope: Tensor | None  # the keys' last values, if k lacks them; it may have one head
    v: Tensor | None
    kv_offsets: Tensor | None  # [batch + 1]

    # Masks.
    causal: bool | None
    top_left: bool | None  # aligns the first query with the first key, and not the last ones
    window_left: int | None  # keys that a query sees before its own position
    window_right: int | None  # and after it
    tree_mask: Tensor | None  # [tokens] of int64
    bias: Tensor | None  # [batch, q_len, heads, keys]; each of the first three sizes may be 1

    # Sparse attention.
    indices: Tensor | None  # [tokens, topk]; a negative index is a hole
    by_position: bool | None  # the indices are positions in their request, and not slots
    topk_lengths: Tensor | None  # [tokens], the entries of each list that count
    request_topk_lengths: Tensor | None  # [batch], the same for all of a request's lists in decode

    # More keys for the same softmax, in a call with `indices` or a window. Each is as the option
    # without the prefix. With a window and no second_indices, a query sees all of these keys.
    second_cache: Tensor | None
    second_cache_format: str | None
    second_cache_fnuz: bool | None
    second_cache_scale: Tensor | None
    second_cache_rope: Tensor | None
    second_kv_lens: Tensor | None
    second_page_table: Tensor | None
    second_page_offsets: Tensor | None
    second_indices: Tensor | None
    second_by_position: bool | None
    second_topk_lengths: Tensor | None
    second_request_topk_lengths: Tensor | None
    second_ratio: int | None  # or at position p, only the first (p + 1) // second_ratio

    # Block-sparse attention, in blocks of 64.
    block_indices: Tensor | None  # [batch, heads, q_blocks, list_size]
    block_counts: Tensor | None  # [batch, heads, q_blocks]
    block_sizes: Tensor | None  # [kv_blocks] or [batch, kv_blocks]

    # Context parallelism: the keys were dealt to the ranks in turn, partition_run at a time.
    partition_ranks: int | None
    partition_rank: int | None
    partition_run: int | None
    total_lens: Tensor | None  # [batch], the keys of all ranks

    # A tensor from empty_plan. A step's first decode call writes it as new_plan, and the other
    # layers read it as plan. With neither, each call plans for itself.
    new_plan: Tensor | None
    plan: Tensor | None

    batch_invariant: bool | None
    products: str | None  # "exact", "fp8", "int16" or "fast_backward"
    kernel: str | None

    # Results.
    out: Tensor | None  # [tokens, heads, d_v]
    out_dtype: torch.dtype | None
    rounding: str | None  # "nearest_even", "truncate" or "half_away"
    lse: Tensor | None  # [tokens, heads] of float32, with any strides
    transposed_lse: bool | None  # the LSE's last two axes are swapped
    positive_empty_lse: bool | None  # a row that sees no key has the LSE +inf, and not -inf
    max_logits: Tensor | None  # [tokens, heads] of float32; written only if it is given


def allocate_results(inputs: Inputs) -> None:
    require_tensor("q", inputs.get("q"), 3)
    q = inputs["q"]
    rows, d_qk = q.shape[:-1], q.shape[-1]
    if "out" not in inputs:
        is_fp16 = getattr(inputs.get("cache"), "dtype", None) == torch.float16
        dtype = q.dtype if q.dtype not in E4M3 else torch.float16 if is_fp16 else torch.bfloat16
        if "v" in inputs:
            d_v = inputs["v"].shape[-1]
        elif "d_v" in inputs:
            d_v = max(inputs["d_v"], 0)
        else:
            d_v = default_d_v(d_qk + (inputs["q_rope"].shape[-1] if "q_rope" in inputs else 0))
        inputs["out"] = q.new_empty((*rows, d_v), dtype=inputs.get("out_dtype", dtype))
    if "lse" not in inputs:
        shape = (*rows[:-2], rows[-1], rows[-2]) if inputs.get("transposed_lse") else rows
        inputs["lse"] = q.new_empty(shape, dtype=torch.float32)


_SIGNATURE = (
    {"q": Tensor, "cache": Tensor},
    AttentionOptions,
    ["out", "lse", "max_logits", "new_plan"],
)
decode_operator = Operator("decode", *_SIGNATURE, describe_decode, allocate_results)
_prefill = with_backward(
    Operator("prefill", *_SIGNATURE, describe_prefill, allocate_results), AttentionOptions
)


def decode(
    q: Tensor, cache: Tensor | None = None, **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]:
    """Attends a few queries of each request to its keys, and returns the output and the LSE.

    q is [batch, q_len, heads, d_qk]; or [batch, heads, d_qk] with one token for each request; or
    [tokens, heads, d_qk] with `q_offsets`. Dense attention over a cache needs `page_table` and
    `kv_lens`, and sparse attention needs `indices`.
    """
    results = decode_operator(q, given(options, q=q, cache=cache))
    return results["out"], results["lse"]


def prefill(
    q: Tensor, cache: Tensor | None = None, **options: Unpack[AttentionOptions]
) -> tuple[Tensor, Tensor]:
    """As decode, for the many queries of a prompt. The keys are in a cache, or are `k` and `v`.

    The output and the LSE have gradients for 16-bit queries, keys and values, and for the sinks.
    """
    results = _prefill(q, given(options, q=q, cache=cache))
    return results["out"], results["lse"]


@remembered
def _plan_bytes(device: torch.device, cpu_threads: int) -> int:
    """The size depends on the context alone, so any valid call gives it."""
    cache = Cache(format=Format.BF16, num_pages=1, page_size=1, d_qk=64)
    args = AttentionArgs(batch=1, heads=1, cache=pointer(cache), page_table_len=1)
    return context_for(device).decode_query(args).plan_bytes


def empty_plan(device: torch.device) -> Tensor:
    """Room for a plan, to give to decode as `new_plan`. A call with no queries does not write it."""
    size = _plan_bytes(device, torch.get_num_threads())
    return torch.empty(size, dtype=torch.uint8, device=device)
