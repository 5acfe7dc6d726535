"""Video Sparse Attention."""

from __future__ import annotations

import math
from ctypes import pointer
from typing import TYPE_CHECKING, TypedDict

from torch import Tensor

from .._abi import VsaArgs, VsaBackwardArgs
from ._autograd import Differentiable
from ._call import HALVES
from ._description import Description, Inputs, Launch, do_nothing, format_of
from ._operator import Operator, given, require_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BLOCK = 64
_INPUTS = ["q", "k", "v", "gate"]


class VsaOptions(TypedDict, total=False):
    gate: Tensor | None  # as q
    q_sizes: Tensor | None  # [blocks] or [batch, blocks] of int32, the valid tokens of each block
    kv_sizes: Tensor | None
    softmax_scale: float | None
    kernel: str | None
    out: Tensor | None
    blocks: Tensor | None  # [batch, heads, q_blocks, topk] of int32; written only if it is given
    block_tokens: int | None  # 64, the default, 128 or 256


def _args(call: Description) -> VsaArgs:
    q = call.tensor("q", (None,) * 4, HALVES)
    batch, q_len, heads, width = q.shape
    k = call.tensor("k", (batch, None, heads, width), (q.dtype,))
    args = VsaArgs(batch=batch, heads=heads, d=width, q_len=q_len, kv_len=k.shape[1])
    args.format, args.topk, args.kernel = format_of(q), call.positive("topk"), call.kernel()
    args.softmax_scale = call.positive("softmax_scale")
    for name, like in {"q": q, "k": k, "v": k, "gate": q, "out": q}.items():
        if name != "gate" or name in call.inputs:
            rows = call.tensor(name, like.shape, (q.dtype,))
            call.strided(args, name, f"{name}_strides", name, rows)
    args.block_tokens = call.positive("block_tokens") or _BLOCK
    q_blocks, kv_blocks = (-(-x.shape[1] // args.block_tokens) for x in (q, k))
    for name, blocks in {"q_sizes": q_blocks, "kv_sizes": kv_blocks}.items():
        if name in call.inputs:
            shape = (batch, blocks) if call.ndim(name) == 2 else (blocks,)
            setattr(args, f"{name}_stride", call.table(args, name, name, shape))
    call.packed(args, "blocks", "blocks", (batch, heads, q_blocks, args.topk))
    return args


def _describe(call: Description) -> Launch:
    args = _args(call)
    if call.inputs["q"].numel() == 0:
        return do_nothing
    return call.with_workspace(args, call.context.vsa_query, call.context.vsa)


def _describe_backward(call: Description) -> Launch:
    args, context = VsaBackwardArgs(forward=pointer(_args(call))), call.context
    for name in ("out", *_INPUTS):
        if (like := call.inputs.get(name)) is not None:
            rows = call.tensor(f"d_{name}", like.shape, (like.dtype,))
            call.strided(args, f"d_{name}", f"d_{name}_strides", f"d_{name}", rows)
    return call.with_workspace(args, context.vsa_backward_query, context.vsa_backward)


def _backward(inputs: Inputs) -> dict[str, Tensor]:
    q = inputs["q"]
    new = q.new_empty if q.numel() > 0 else q.new_zeros
    gradients = {name: new(inputs[name].shape) for name in _INPUTS if name in inputs}
    if q.numel() > 0:
        _vsa_backward(q, inputs | {f"d_{name}": x for name, x in gradients.items()})
    return gradients


def _allocate(inputs: Inputs) -> None:
    require_tensor("q", inputs.get("q"))
    if "out" not in inputs:
        inputs["out"] = inputs["q"].new_empty(inputs["q"].shape)


_PARAMETERS = {"q": Tensor, "k": Tensor, "v": Tensor, "topk": int}
_GRADIENTS = [f"d_{name}" for name in _INPUTS]
_vsa_backward = Operator(
    "vsa_backward",
    _PARAMETERS | dict.fromkeys(["d_out", *_GRADIENTS], Tensor),
    VsaOptions,
    _GRADIENTS,
    _describe_backward,
)
_vsa = Differentiable(
    Operator("vsa", _PARAMETERS, VsaOptions, ["out", "blocks"], _describe, _allocate),
    _INPUTS,
    ["out"],
    _backward,
)


def vsa(q: Tensor, k: Tensor, v: Tensor, topk: int, **options: Unpack[VsaOptions]) -> Tensor:
    """Attends each block of queries to its `topk` best blocks of keys, and to the blocks' means.

    q, k, v and the result are [batch, tokens, heads, width]. Pass a transposed view for any other
    order. q, k, v and the gate get gradients.
    """
    out: Tensor = _vsa(q, given(options, q=q, k=k, v=v, topk=topk))["out"]
    return out


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | tuple[int, int, int] = (4, 4, 4),
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """The same with FastVideo's arguments, where tensors are [batch, heads, tokens, width].

    `block_size` gives the three sides of a tile, or one number for them all.
    """
    tokens = block_size**3 if isinstance(block_size, int) else math.prod(block_size)
    out = vsa(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        topk,
        gate=None
        if compress_attn_weight is None
        else compress_attn_weight.expand_as(q).transpose(1, 2),
        q_sizes=q_variable_block_sizes.int(),
        kv_sizes=variable_block_sizes.int(),
        block_tokens=tokens,
    )
    return out.transpose(1, 2)
