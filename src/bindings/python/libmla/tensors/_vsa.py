"""Video Sparse Attention."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypedDict

from torch import Tensor

from .._abi import VsaArgs
from ._call import HALVES
from ._description import Description, Inputs, Launch, do_nothing, format_of
from ._operator import Operator, given, require_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

_BLOCK = 64


class VsaOptions(TypedDict, total=False):
    gate: Tensor | None  # as q
    q_sizes: Tensor | None  # [blocks] or [batch, blocks] of int32, the valid tokens of each block
    kv_sizes: Tensor | None
    softmax_scale: float | None
    kernel: str | None
    out: Tensor | None
    blocks: Tensor | None  # [batch, heads, q_blocks, topk] of int32; written only if it is given


def _describe(call: Description) -> Launch:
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
    q_blocks, kv_blocks = (-(-x.shape[1] // _BLOCK) for x in (q, k))
    for name, blocks in {"q_sizes": q_blocks, "kv_sizes": kv_blocks}.items():
        if name in call.inputs:
            shape = (batch, blocks) if call.ndim(name) == 2 else (blocks,)
            setattr(args, f"{name}_stride", call.table(args, name, name, shape))
    call.packed(args, "blocks", "blocks", (batch, heads, q_blocks, args.topk))
    if q.numel() == 0:
        return do_nothing
    return call.with_workspace(args, call.context.vsa_query, call.context.vsa)


def _allocate(inputs: Inputs) -> None:
    require_tensor("q", inputs.get("q"))
    if "out" not in inputs:
        inputs["out"] = inputs["q"].new_empty(inputs["q"].shape)


_PARAMETERS = {"q": Tensor, "k": Tensor, "v": Tensor, "topk": int}
_vsa = Operator("vsa", _PARAMETERS, VsaOptions, ["out", "blocks"], _describe, _allocate)


def vsa(q: Tensor, k: Tensor, v: Tensor, topk: int, **options: Unpack[VsaOptions]) -> Tensor:
    """Attends each block of 64 queries to its `topk` best blocks of keys, and to the blocks' means.

    q, k, v and the result are [batch, tokens, heads, width]. Pass a transposed view for any other
    order.
    """
    out: Tensor = _vsa(q, given(options, q=q, k=k, v=v, topk=topk))["out"]
    return out
