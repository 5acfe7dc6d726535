"""Merging the results of attention over disjoint keys."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import pointer
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from .._abi import MergeArgs, Rounding, States
from ._call import HALVES
from ._description import FLOAT32, Description, Inputs, Launch, do_nothing, format_of
from ._operator import Operator, given, require_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TYPES = (*HALVES, torch.float32)


class MergeOptions(TypedDict, total=False):
    out: Tensor | None  # it and `lse` may be among the inputs, which keeps a running result
    lse: Tensor | None
    out_dtype: torch.dtype | None  # bf16, fp16 or float32; default: the first input's
    rounding: str | None
    sinks: Tensor | None  # [heads] of float32


def _place(call: Description, struct: Any, field: str, name: str, rows: Tensor) -> None:
    """`rows` is [batch, q_len, heads, width], or has no axis of q_len."""
    call.strided(struct, field, f"{field}_strides", name, rows if rows.ndim == 4 else rows[:, None])


def _describe(call: Description) -> Launch:
    inputs = call.inputs
    count, is_stack = len(inputs["outs"]), inputs.get("is_stack")
    if len(inputs["lses"]) != count:
        raise ValueError(f"lses has {len(inputs['lses'])} tensors; it must have {count}, as outs")
    out = call.tensor("out", (None,) * (4 if call.ndim("out") == 4 else 3), _TYPES)
    args = MergeArgs(batch=len(out), q_len=out.shape[1] if out.ndim == 4 else 1, inputs=count)
    args.heads, args.d_v = out.shape[-2:]
    args.out_format, args.out_rounding = format_of(out), call.choice("rounding", Rounding)
    _place(call, args, "out", "out", out)
    if "lse" in inputs:
        lse = call.check("lse", inputs["lse"], out.shape[:-1], FLOAT32)
        _place(call, args, "lse", "lse", lse[..., None])
    call.packed(args, "sinks", "sinks", (args.heads,), FLOAT32)

    pointers = (ctypes.POINTER(States) * count)()
    for index in range(count):
        names = f"outs[{index}]", f"lses[{index}]"
        values = call.tensor(names[0], (None, *out.shape) if is_stack else out.shape, _TYPES)
        lse = call.check(names[1], inputs[names[1]], values.shape[:-1], FLOAT32)[..., None]
        lse = call.rows(names[1], lse, lse.shape, FLOAT32)
        states = States(format=format_of(values))
        if is_stack:
            states.count, states.out_step, states.lse_step = (
                len(lse),
                values.stride(0),
                lse.stride(0),
            )
            values, lse = values[0], lse[0]
        _place(call, states, "out", names[0], values)
        _place(call, states, "lse", names[1], lse)
        pointers[index] = pointer(states)
    args.states = ctypes.cast(pointers, type(args.states))  # type: ignore[type-var, unused-ignore]
    context = call.context
    return (lambda _, stream: context.merge(args, stream)) if out.numel() else do_nothing


def _allocate(inputs: Inputs) -> None:
    first = inputs["outs"][0]
    shape = first.shape[1:] if inputs.get("is_stack") else first.shape
    if "out" not in inputs:
        inputs["out"] = first.new_empty(shape, dtype=inputs.get("out_dtype", first.dtype))
    if "lse" not in inputs:
        inputs["lse"] = first.new_empty(shape[:-1], dtype=torch.float32)


_PARAMETERS = {"outs": list, "lses": list, "is_stack": bool}
_merge = Operator("merge", _PARAMETERS, MergeOptions, ["out", "lse"], _describe, _allocate)


def merge(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    **options: Unpack[MergeOptions],
) -> tuple[Tensor, Tensor]:
    """Combines outputs, [tokens, heads, d_v], by their LSEs, [tokens, heads], and returns both.

    `tokens` is one axis or two. Pass up to 32 tensors, or one that stacks any number on its first
    axis, as an all-gather does.
    """
    is_stack = isinstance(outs, Tensor)
    values, statistics = ([x] if isinstance(x, Tensor) else list(x) for x in (outs, lses))
    if not values:
        raise ValueError("outs is empty; it must have a tensor")
    for index, each in enumerate(values + statistics):
        require_tensor("outs" if index < len(values) else "lses", each, 2)
    results = _merge(values[0], given(options, outs=values, lses=statistics, is_stack=is_stack))
    return results["out"], results["lse"]
