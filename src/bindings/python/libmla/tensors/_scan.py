"""The selective scan of Mamba layers."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor

from .._abi import ScanArgs, ScanStrides
from ._call import HALVES
from ._description import FLOAT32, Description, Inputs, Launch, do_nothing, format_of
from ._operator import Operator, given, require_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


class ScanOptions(TypedDict, total=False):
    """The tensors other than `out` are float32."""

    d: Tensor | None  # [channels]
    delta_bias: Tensor | None  # [delta_channels]
    softplus: bool | None
    initial_state: Tensor | None  # [batch, channels, states]
    final_state: Tensor | None  # written only if it is given; it may be initial_state
    out: Tensor | None
    out_dtype: torch.dtype | None  # float32, or by default that of u


def _describe(call: Description) -> Launch:
    u = call.tensor("u", (None,) * 3, (torch.float32, *HALVES))
    batch, channels, steps = u.shape
    states = call.check("a", call.inputs.get("a"), (channels, None), FLOAT32).shape[1]
    groups = (None,) if call.ndim("b") == 4 else ()
    b = call.tensor("b", (batch, *groups, states, steps), (u.dtype,))
    rows = {
        "u": u,
        "delta": call.tensor("delta", (batch, None, steps), (u.dtype,)),
        "b": b,
        "c": call.tensor("c", b.shape, (u.dtype,)),
        "out": call.tensor("out", u.shape, (u.dtype, torch.float32)),
    }
    args = ScanArgs(batch=batch, channels=channels, steps=steps, states=states)
    args.groups, args.delta_channels = b.shape[1] if groups else 1, rows["delta"].shape[1]
    args.format, args.out_format = format_of(u), format_of(rows["out"])
    args.softplus = bool(call.inputs.get("softplus"))
    for name, tensor in rows.items():
        request, *group, row, _ = tensor.stride()
        call.point(args, name, name, tensor)
        setattr(args, f"{name}_strides", ScanStrides(request=request, group=sum(group), row=row))
    shapes = {
        "a": (channels, states),
        "d": (channels,),
        "delta_bias": (args.delta_channels,),
        "initial_state": (batch, channels, states),
        "final_state": (batch, channels, states),
    }
    for name, shape in shapes.items():
        call.packed(args, name, name, shape, FLOAT32)
    context = call.context
    return (lambda _, stream: context.scan(args, stream)) if batch * channels else do_nothing


def _allocate(inputs: Inputs) -> None:
    require_tensor("u", inputs.get("u"))
    if "out" not in inputs:
        inputs["out"] = inputs["u"].new_empty(inputs["u"].shape, dtype=inputs.get("out_dtype"))


_PARAMETERS = dict.fromkeys(["u", "delta", "a", "b", "c"], Tensor)
_scan = Operator("scan", _PARAMETERS, ScanOptions, ["out", "final_state"], _describe, _allocate)


def scan(
    u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor, **options: Unpack[ScanOptions]
) -> Tensor:
    """Runs the scan over u, [batch, channels, steps], and returns an output of the same shape.

    `delta` is [batch, delta_channels, steps], and `a` is [channels, states] of float32. `b` and `c`
    are [batch, groups, states, steps], or have no axis for one group.
    """
    out: Tensor = _scan(u, given(options, u=u, delta=delta, a=a, b=b, c=c))["out"]
    return out
