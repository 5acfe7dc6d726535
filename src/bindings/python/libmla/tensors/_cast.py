"""Prefill whose output goes through the inverse RoPE and a cast to e4m3."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ._attention import AttentionOptions, allocate_results
from ._attention_args import attention_args
from ._description import Description, Inputs, Launch, do_nothing
from ._operator import Operator, given, require_tensor
from ._prepare import prepare_args

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CastOptions(AttentionOptions, total=False):
    """Those of prefill for a cache, less `out`, a bias and blocks; and these, as in prepare."""

    rope_halves: bool | None
    group_size: int | None  # default 128
    amax_floor: float | None
    scales_dtype: (
        torch.dtype | None
    )  # float32, the default, or int32 that each hold four e8m0 codes


class Cast(NamedTuple):
    codes: Tensor  # [tokens, heads, d_v] of e4m3
    scales: Tensor  # [tokens, heads, groups], or a quarter as many words
    lse: Tensor


_EPILOGUE = ("positions", "cos_sin", "rope_halves", "group_size", "amax_floor")


def _allocate(inputs: Inputs) -> None:
    allocate_results(inputs)
    out, dtype = inputs["out"], inputs.get("scales_dtype", torch.float32)
    groups = out.shape[-1] // max(inputs.get("group_size", 128), 1)
    words = groups if dtype == torch.float32 else (groups + 3) // 4
    if "codes" not in inputs:
        inputs["codes"] = out.new_empty(out.shape, dtype=torch.float8_e4m3fn)
        inputs["scales"] = out.new_empty((*out.shape[:-1], words), dtype=dtype)


def _describe(call: Description) -> Launch:
    inputs, context = call.inputs, call.context
    attention = attention_args(call, is_decode=False)
    rows = {"values": "out", "out": "codes", "scales": "scales"}
    views = {name: inputs[own].flatten(0, -3) for name, own in rows.items()}
    views |= {name: inputs[name] for name in _EPILOGUE if name in inputs}
    epilogue = call.part(views | {"inverse": True}, rows, prepare_args)
    if inputs["out"].numel() == 0:
        return do_nothing
    return call.with_workspace(
        attention,
        context.prefill_query,
        lambda args, stream: context.prefill_and_prepare(args, epilogue, stream),
    )


_prefill_and_cast = Operator(
    "prefill_and_cast",
    dict.fromkeys(["q", "cache", "positions", "cos_sin", "codes", "scales"], Tensor),
    CastOptions,
    ["out", "codes", "scales", "lse", "max_logits"],
    _describe,
    _allocate,
    without=[
        *("k", "k_rope", "v", "kv_offsets", "bias", "plan", "new_plan"),
        *("block_indices", "block_counts", "block_sizes"),
    ],
)


def prefill_and_cast(
    q: Tensor, cache: Tensor, positions: Tensor, cos_sin: Tensor, **options: Unpack[CastOptions]
) -> Cast:
    """As prefill and then prepare, in one kernel where that is faster.

    `positions` has one integer for each token of the batch, and `cos_sin` is [positions, d_rope].
    RoPE turns the last d_rope values of each output row back by its token's angles.
    """
    if made := [name for name in ("out", "codes", "scales") if name in options]:
        raise TypeError(f"prefill_and_cast() got an unexpected keyword argument {made[0]!r}")
    require_tensor("positions", positions)
    require_tensor("cos_sin", cos_sin, 2)
    inputs = given(options, q=q, cache=cache, positions=positions, cos_sin=cos_sin)
    results = _prefill_and_cast(q, inputs)
    return Cast(results["codes"], results["scales"], results["lse"])
