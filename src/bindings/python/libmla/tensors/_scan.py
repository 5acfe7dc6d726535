"""The selective scan of Mamba layers."""

from __future__ import annotations

from ctypes import pointer
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor

from .._abi import ScanArgs, ScanBackwardArgs, ScanStrides
from .._struct import Struct
from ._autograd import Differentiable
from ._call import HALVES, Shape
from ._description import FLOAT32, Description, Inputs, Launch, do_nothing, format_of
from ._operator import Operator, given, require_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PLAIN = (torch.float32, *HALVES)
_STEP_INPUTS = ["u", "delta", "b", "c", "z"]
_INPUTS = [*_STEP_INPUTS, "a", "d", "delta_bias", "initial_state"]


class ScanOptions(TypedDict, total=False):
    d: Tensor | None  # [channels] of float32
    delta_bias: Tensor | None  # [delta_channels] of float32
    softplus: bool | None
    initial_state: Tensor | None  # [batch, channels, states] of float32 or a 16-bit type
    final_state: Tensor | None  # written only if it is given; it may be initial_state
    out: Tensor | None
    out_dtype: torch.dtype | None  # float32, or by default that of u

    z: Tensor | None  # as u; multiplies the output by silu(z)
    offsets: (
        Tensor | None
    )  # [batch + 1] of int32. The arrays of steps then have no axis of requests
    state_indices: Tensor | None  # [batch] of int32, into states that are a pool; -1 is padding
    has_initial_state: Tensor | None  # [batch] of bool
    segments: int | None  # scans up to this many parts of each request in parallel


def _steps(call: Description, args: Struct, name: str, shape: Shape, dtype: torch.dtype) -> int:
    """Points a field at an array of steps. Returns their stride if it is channels-last, and else 0."""
    array = call.check(name, call.inputs.get(name), shape, (dtype,))
    is_last = array.stride(-1) > 1 and array.stride(-2) == 1 and array.shape[-1] > 1
    if is_last:
        array = call.plain(name, array.mT).mT
        is_last = array.stride(-1) >= array.shape[-2]
    if not is_last:
        array = call.plain(name, array)
    *outer, row, step = array.stride()
    request = 0 if "offsets" in call.inputs else outer.pop(0)
    call.point(args, name, name, array)
    setattr(args, f"{name}_strides", ScanStrides(request=request, group=sum(outer), row=row))
    return step if is_last else 0


def _states(call: Description, args: ScanArgs) -> None:
    inputs = call.inputs
    shape: Shape = (None if "state_indices" in inputs else args.batch, args.channels, args.states)
    for name in ("final_state", "initial_state"):
        if name not in inputs:
            continue
        states = call.check(name, inputs[name], shape, _PLAIN)
        is_16 = states.dtype != torch.float32
        stride = states.stride(0) if len(states) > 1 else states[:1].numel()
        if (
            not states[:1].is_contiguous()
            or stride < states[:1].numel()
            or args.state_stride not in (0, stride)
        ):
            states, stride = call.copy(name), states[:1].numel()
        if args.state_stride not in (0, stride) or (
            is_16 and args.state_format not in (0, format_of(states))
        ):
            raise ValueError(
                "initial_state and final_state must have the same strides and 16-bit type"
            )
        call.point(args, f"{name}_16" if is_16 else name, name, states)
        shape, args.state_stride = states.shape, stride
        if is_16:
            args.state_format = format_of(states)
        if "state_indices" in inputs:
            args.state_slots = len(states)
    call.packed(args, "state_indices", "state_indices", (args.batch,))
    call.packed(args, "has_initial_state", "has_initial_state", (args.batch,), (torch.bool,))


def _args(call: Description) -> ScanArgs:
    inputs, args = call.inputs, ScanArgs()
    is_ragged = "offsets" in inputs
    u = call.check("u", inputs.get("u"), (None,) * (2 if is_ragged else 3), _PLAIN)
    *batch, args.channels, args.steps = u.shape
    args.batch = call.groups(args, "offsets", "offsets") if is_ragged else batch[0]
    args.states = call.check("a", inputs.get("a"), (args.channels, None), FLOAT32).shape[1]
    groups = (None,) if call.ndim("b") > u.ndim else ()
    b = call.check("b", inputs.get("b"), (*batch, *groups, args.states, args.steps), (u.dtype,))
    out = call.check("out", inputs.get("out"), u.shape, (u.dtype, torch.float32))
    shapes: dict[str, Shape] = {
        "u": u.shape,
        "delta": (*batch, None, args.steps),
        "b": b.shape,
        "c": b.shape,
        "out": u.shape,
    }
    for name, shape in (shapes | ({"z": u.shape} if "z" in inputs else {})).items():
        step = _steps(call, args, name, shape, out.dtype if name == "out" else u.dtype)
        setattr(args.step_strides, name, step)
    args.groups, args.delta_channels = b.shape[-3] if groups else 1, inputs["delta"].shape[-2]
    args.format, args.out_format = format_of(u), format_of(out)
    args.softplus, args.segments = bool(inputs.get("softplus")), call.positive("segments")
    call.packed(args, "a", "a", (args.channels, args.states), FLOAT32)
    call.packed(args, "d", "d", (args.channels,), FLOAT32)
    call.packed(args, "delta_bias", "delta_bias", (args.delta_channels,), FLOAT32)
    _states(call, args)
    return args


def _describe(call: Description) -> Launch:
    args, context = _args(call), call.context
    if args.batch * args.channels == 0:
        return do_nothing
    if args.segments > 1:
        return call.with_workspace(args, context.scan_query, context.scan)
    return lambda _, stream: context.scan(args, stream)


def _describe_backward(call: Description) -> Launch:
    inputs, forward = call.inputs, _args(call)
    args, context = ScanBackwardArgs(forward=pointer(forward)), call.context
    args.d_out_step_stride = _steps(call, args, "d_out", inputs["out"].shape, inputs["out"].dtype)
    for name in _INPUTS:
        if (like := inputs.get(name)) is not None:
            dtype = like.dtype if name in _STEP_INPUTS else torch.float32
            call.packed(args, f"d_{name}", f"d_{name}", like.shape, (dtype,))
    states = (forward.batch, forward.channels, forward.states)
    call.packed(args, "d_final_state", "d_final_state", states, FLOAT32)
    return call.with_workspace(args, context.scan_backward_query, context.scan_backward)


def _backward(inputs: Inputs) -> dict[str, Tensor]:
    u = inputs["u"]
    new = u.new_zeros if "offsets" in inputs or u.numel() == 0 else u.new_empty
    gradients = {
        name: new(inputs[name].shape, dtype=u.dtype if name in _STEP_INPUTS else torch.float32)
        for name in _INPUTS
        if name in inputs
    }
    inputs.pop("out_dtype", None)
    if "d_final_state" in inputs:
        inputs["d_final_state"] = inputs["d_final_state"].float()
    if u.numel() > 0:
        _scan_backward(u, inputs | {f"d_{name}": x for name, x in gradients.items()})
    return {name: x.to(inputs[name].dtype) for name, x in gradients.items()}


def _allocate(inputs: Inputs) -> None:
    require_tensor("u", inputs.get("u"))
    if "out" not in inputs:
        inputs["out"] = inputs["u"].new_empty(inputs["u"].shape, dtype=inputs.get("out_dtype"))


_PARAMETERS = dict.fromkeys(["u", "delta", "a", "b", "c"], Tensor)
_GRADIENTS = [f"d_{name}" for name in _INPUTS]
_scan_backward = Operator(
    "scan_backward",
    _PARAMETERS | dict.fromkeys(["d_out", "d_final_state", *_GRADIENTS], Tensor),
    ScanOptions,
    _GRADIENTS,
    _describe_backward,
)
_scan = Differentiable(
    Operator("scan", _PARAMETERS, ScanOptions, ["out", "final_state"], _describe, _allocate),
    _INPUTS,
    ["out", "final_state"],
    _backward,
    lambda inputs: "state_indices" if "state_indices" in inputs else None,
)


def scan(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Unpack[ScanOptions]
) -> Tensor:
    """Runs the scan over u, [batch, channels, steps], and returns an output of the same shape.

    `delta` is [batch, delta_channels, steps], and `a` is [channels, states] of float32. `b` and `c`
    are [batch, groups, states, steps], or have no axis for one group. Each array of steps may be a
    transposed view of one that is channels-last. Every floating-point input gets a gradient.
    """
    out: Tensor = _scan(u, given(options, u=u, delta=delta, a=a, b=b, c=c))["out"]
    return out


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same with mamba-ssm's arguments. `A` must be real.

    A `B` or `C` of [channels, states], which is the same at every step, costs a copy for each step.
    """
    if A.is_complex():
        raise TypeError(f"A has the type {A.dtype}; it must be real")
    dtype, (batch, channels, steps) = u.dtype, u.shape
    if B.ndim == 2 or C.ndim == 2:

        def for_each_channel(x: Tensor) -> Tensor:
            x = x[None, :, :, None] if x.ndim == 2 else x[:, None] if x.ndim == 3 else x
            return (
                x.float().repeat_interleave(channels // x.shape[1], 1).expand(batch, -1, -1, steps)
            )

        u, delta, z = u.float(), delta.float(), None if z is None else z.float()
        B, C = for_each_channel(B), for_each_channel(C)
    state = u.new_empty((batch, *A.shape), dtype=torch.float32) if return_last_state else None
    out = scan(
        u,
        delta,
        A.float(),
        B[:, None] if B.ndim == 3 else B,
        C[:, None] if C.ndim == 3 else C,
        d=None if D is None else D.float(),
        z=z,
        delta_bias=None if delta_bias is None else delta_bias.float(),
        softplus=delta_softplus,
        final_state=state,
    ).to(dtype)
    return out if state is None else (out, state)
