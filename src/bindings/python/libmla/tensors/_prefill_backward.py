"""The backward pass of prefill."""

from __future__ import annotations

from ctypes import pointer

import torch
from torch import Tensor

from .._abi import PrefillBackwardArgs
from ._attention_args import attention_args
from ._autograd import Differentiable
from ._call import HALVES
from ._description import FLOAT32, Description, Inputs, Launch
from ._operator import Operator

# Options that do not change what a call means.
_IGNORED = [
    "kernel",
    "rounding",
    "out_dtype",
    "max_logits",
    "plan",
    "new_plan",
    "prefix_offsets",
    "prefix_lens",
]
_GRADIENTS = ["d_q", "d_k", "d_v", "d_sinks"]


def _describe(call: Description) -> Launch:
    inputs = call.inputs
    args = PrefillBackwardArgs(forward=pointer(attention_args(call, is_decode=False)))
    out = inputs["out"]
    d_out = call.tensor("d_out", out.shape, (out.dtype,))
    call.strided(args, "d_out", "d_out_strides", "d_out", call.by_request(d_out))
    d_lse = inputs["d_lse"].mT if inputs.get("transposed_lse") else inputs["d_lse"]
    call.per_head(args, "d_lse", "d_lse", call.check("d_lse", d_lse, out.shape[:-1], FLOAT32))
    for name, shape in _shapes(inputs).items():
        call.packed(
            args, name, _operand(name), shape, FLOAT32 if name == "d_sinks" else (out.dtype,)
        )
    context = call.context
    return call.with_workspace(args, context.prefill_backward_query, context.prefill_backward)


def _operand(gradient: str) -> str:
    """A gradient's name in the operator, where d_v is the width of a value."""
    return "d_values" if gradient == "d_v" else gradient


def _shapes(inputs: Inputs) -> dict[str, tuple[int, ...]]:
    q, keys = inputs["q"], inputs["k" if "k" in inputs else "cache"]
    d_qk = q.shape[-1] + (inputs["q_rope"].shape[-1] if "q_rope" in inputs else 0)
    shapes = {"d_q": (*q.shape[:-1], d_qk), "d_k": (*keys.shape[:-1], d_qk)}
    return shapes | {
        f"d_{name}": tuple(inputs[name].shape) for name in ("v", "sinks") if name in inputs
    }


def _lacks(inputs: Inputs) -> str | None:
    if "second_cache" in inputs:
        return "a second cache"
    types = [
        getattr(inputs[name], "dtype", None) for name in ("q", "cache", "out") if name in inputs
    ]
    for dtype in [*types, inputs.get("out_dtype", torch.bfloat16)]:
        if dtype not in HALVES:
            return f"{dtype}; queries, keys and output must be 16-bit"
    return None


def with_backward(prefill: Operator, options: type) -> Differentiable:
    outputs = [_operand(name) for name in _GRADIENTS]
    parameters = dict.fromkeys(["q", "cache", "d_out", "d_lse", *outputs], Tensor)
    without = [*_IGNORED, *(name for name in options.__annotations__ if name.startswith("second_"))]
    operator = Operator(
        "prefill_backward", parameters, options, outputs, _describe, without=without
    )

    def backward(inputs: Inputs) -> dict[str, Tensor]:
        q, keys = inputs["q"], "k" if "k" in inputs else "cache"
        is_empty = inputs["out"].numel() == 0 or inputs[keys].numel() == 0
        whole = {}
        for name, shape in _shapes(inputs).items():
            is_left_alone = is_empty or (name == "d_q" and "q_offsets" in inputs)
            dtype = torch.float32 if name == "d_sinks" else q.dtype
            whole[name] = (q.new_zeros if is_left_alone else q.new_empty)(shape, dtype=dtype)
        if not is_empty:
            kept = {name: x for name, x in inputs.items() if name not in without}
            operator(q, kept | {_operand(name): x for name, x in whole.items()})

        gradients: dict[str, Tensor] = {
            name: whole[f"d_{name}"] for name in ("v", "sinks") if name in inputs
        }
        for name, rows in {"q": whole["d_q"], keys: whole["d_k"]}.items():
            width, rope = inputs[name].shape[-1], f"{name}_rope"
            gradients[name] = rows[..., :width]
            if rope in inputs:
                gradients[rope] = rows[..., width:].sum_to_size(inputs[rope].shape)
        return gradients

    differentiable = ["q", "q_rope", "k", "k_rope", "v", "cache", "cache_rope", "sinks"]
    return Differentiable(prefill, differentiable, ["out", "lse"], backward, _lacks)
