"""Preparing queries and keys: a pool, a norm, RoPE, a Hadamard rotation and quantization."""

from __future__ import annotations

from ctypes import pointer
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._abi import (
    Encoding,
    Format,
    Norm,
    Pool,
    PrepareArgs,
    RopePairing,
    ScaleStrides,
    Transform,
    Turn,
)
from ._cache import CacheOptions
from ._call import FORMATS, HALVES
from ._description import E4M3, FLOAT32, INT32, Description, Inputs, Launch, do_nothing, format_of
from ._operator import Operator, given, require_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

_PLAIN = (torch.float32, *HALVES)
_E2M1 = torch.uint8  # two values a byte


class PrepareOptions(CacheOptions, total=False):
    """The stages are in the order in which they apply. `rows` stands for the axes before the width."""

    positions: Tensor | None  # [tokens] of int32 or int64; needed for RoPE, a ratio or a pool
    ratio: int | None  # only the last of each `ratio` positions has a result

    # A gated pool over each group. With `overlap`, values, gates and bias are twice as wide as a result.
    gates: Tensor | None  # as values
    gate_bias: Tensor | None  # [ratio, row] of float32
    overlap: bool | None
    state: Tensor | None  # [states, ring, 2, row] of float32
    state_indices: (
        Tensor | None
    )  # [batch], where a negative one is padding; or a page table, [batch, pages]
    q_offsets: Tensor | None  # [batch + 1], if the requests differ in their tokens

    norm: str | None  # "rms" or "layer"
    norm_width: int | None  # default: that of norm_weight, or else the whole row
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    epsilon: float | None  # default 1e-6

    cos_sin: Tensor | None  # [positions, d_rope]: RoPE turns the last d_rope values
    rope_first: bool | None  # or the first
    rope_halves: bool | None  # pairs value i with i + d_rope / 2, and not 2i with 2i + 1
    inverse: bool | None

    hadamard: int | None  # the size of the rotation, at most 128

    # The result goes to a cache, or else to `out`.
    cache: Tensor | None
    slots: Tensor | None  # [tokens] of int32 or int64
    out: Tensor | None  # it may be `values`
    out_dtype: torch.dtype | None  # also e4m3, or uint8 for e2m1

    # The scales of a quantized `out`: [rows, groups] of float32, or [rows, groups / 4] of int32 that
    # each hold four e8m0 codes, with any strides.
    scales: Tensor | None
    scales_dtype: torch.dtype | None  # default: float32 with e4m3, and int32 with e2m1
    group_size: int | None  # default 128, or 32 with e2m1
    amax_floor: float | None

    # [rows]. `weights` becomes head_weights * head_factor in float32. If a row of e4m3 is one group
    # and no scales are asked for, its scale is multiplied in too.
    head_weights: Tensor | None
    head_factor: float | None
    weights: Tensor | None


class Prepared(NamedTuple):
    """What a call lacks is None."""

    out: Tensor | None
    scales: Tensor | None
    weights: Tensor | None


# An option that would otherwise be ignored, and one that it needs.
_NEEDS = {
    **dict.fromkeys(["gate_bias", "overlap", "state", "state_indices", "q_offsets"], "gates"),
    **dict.fromkeys(["norm_width", "norm_weight", "norm_bias", "epsilon"], "norm"),
    **dict.fromkeys(["rope_first", "rope_halves", "inverse"], "cos_sin"),
    **dict.fromkeys(["slots", "cache_rope", "cache_format", "cache_scale"], "cache"),
    **dict.fromkeys(["head_factor", "weights"], "head_weights"),
}


def _width(inputs: Inputs) -> int:
    return int(inputs["values"].shape[-1]) // (2 if inputs.get("overlap") else 1)


def _group_size(inputs: Inputs) -> int:
    return int(inputs.get("group_size", 32 if inputs["out"].dtype == _E2M1 else 128))


def _scale_words(inputs: Inputs, dtype: torch.dtype) -> int:
    groups = _width(inputs) // max(_group_size(inputs), 1)
    return groups if dtype == torch.float32 else (groups + 3) // 4


def _by_head(tensor: Tensor, values: Tensor) -> Tensor:
    """Gives a tensor the axis of heads that `values` may lack."""
    return tensor.unsqueeze(1) if values.ndim == 2 else tensor


def _pool(call: Description, values: Tensor) -> Pool:
    row = values.shape[-1]
    pool = Pool(overlap=bool(call.inputs.get("overlap")))
    pool.gates_stride = call.table(pool, "gates", "gates", values.shape, (values.dtype,))
    call.packed(pool, "bias", "gate_bias", (call.inputs.get("ratio", 1), row), FLOAT32)
    state = call.check("state", call.inputs.get("state"), (None, None, 2, row), FLOAT32)
    if not state[:1].is_contiguous() or (len(state) > 1 and state.stride(0) == 0):
        raise ValueError(
            f"state has the strides {list(state.stride())}; each state must be contiguous"
        )
    call.point(pool, "state", "state", state)
    pool.states, pool.ring, pool.state_stride = len(state), state.shape[1], state.stride(0)
    shape = (None,) * (2 if call.ndim("state_indices") == 2 else 1)
    indices = call.check("state_indices", call.inputs.get("state_indices"), shape, INT32)
    stride = call.table(pool, "state_indices", "state_indices", shape)
    pool.batch = len(indices)
    if indices.ndim == 2:
        pool.table_len, pool.table_stride = indices.shape[1], stride
    call.packed(pool, "q_offsets", "q_offsets", (pool.batch + 1,))
    return pool


def _norm(call: Description, t: Transform) -> None:
    inputs = call.inputs
    t.norm, t.epsilon = call.choice("norm", Norm), call.positive("epsilon")
    t.norm_width = call.positive("norm_width")
    types: tuple[torch.dtype, ...] = _PLAIN
    for name in ("norm_weight", "norm_bias"):
        if name in inputs:
            array = call.check(name, inputs[name], (t.norm_width or None,), types)
            t.norm_width, t.weight_format, types = len(array), format_of(array), (array.dtype,)
            call.packed(t, name, name, array.shape, types)


def _out(call: Description, t: Transform, values: Tensor) -> None:
    inputs, rows = call.inputs, values.shape[:-1]
    is_e2m1 = inputs["out"].dtype == _E2M1
    out = call.tensor("out", (*rows, t.width // (2 if is_e2m1 else 1)), (*_PLAIN, *E4M3, _E2M1))
    call.strided(t, "out", "out_strides", "out", _by_head(out, values))
    t.out_format, t.out_encoding = (
        (Format.E2M1, Encoding.OCP)
        if is_e2m1
        else FORMATS.get(out.dtype, (Format.FP32, Encoding.OCP))
    )
    t.group_size = call.positive("group_size") or _group_size(inputs)
    if "scales" in inputs:
        shape = (*rows, _scale_words(inputs, inputs["scales"].dtype))
        scales = _by_head(call.check("scales", inputs["scales"], shape, (*FLOAT32, *INT32)), values)
        if any(
            step == 0 and size > 1 for step, size in zip(scales.stride(), scales.shape, strict=True)
        ):
            raise ValueError(
                f"scales has the strides {list(inputs['scales'].stride())}; it must not be broadcast"
            )
        call.point(t, "scales", "scales", scales)
        t.scale_format = Format.FP32 if scales.dtype == torch.float32 else Format.E8M0
        token, head, word = scales.stride()
        t.scale_strides = ScaleStrides(token=token, head=head, word=word)


def prepare_args(call: Description) -> PrepareArgs:
    inputs = call.inputs
    for name, needed in _NEEDS.items():
        if inputs.get(name, False) is not False and needed not in inputs:
            raise ValueError(f"{needed} is None; it is required with {name}")
    values = call.tensor("values", (None,) * (2 if call.ndim("values") == 2 else 3), _PLAIN)
    tokens, heads, _ = _by_head(values, values).shape
    t = Transform(heads=heads, width=_width(inputs), format=format_of(values))
    args = PrepareArgs(count=1, tokens=tokens, transforms=pointer(pointer(t)))
    call.strided(t, "values", "strides", "values", _by_head(values, values))
    t.ratio, t.hadamard = call.positive("ratio"), call.positive("hadamard")
    t.amax_floor = call.positive("amax_floor")
    if "positions" in inputs:
        call.integers(args, "positions", tokens)
    if "gates" in inputs:
        t.pool = pointer(_pool(call, values))
    if "norm" in inputs:
        _norm(call, t)
    if "cos_sin" in inputs:
        table = call.check("cos_sin", inputs["cos_sin"], (None, None), _PLAIN)
        call.packed(args, "cos_sin", "cos_sin", table.shape, _PLAIN)
        (args.max_positions, args.d_rope), args.cos_sin_format = table.shape, format_of(table)
        t.turn = Turn.FIRST if inputs.get("rope_first") else Turn.LAST
        t.pairing = RopePairing.HALVES if inputs.get("rope_halves") else RopePairing.INTERLEAVED
        t.inverse = bool(inputs.get("inverse"))
    if "cache" in inputs:
        t.cache = pointer(call.paged_cache("cache", t.width))
        call.integers(t, "slots", tokens)
    if "out" in inputs:
        _out(call, t, values)
    if "head_weights" in inputs:
        weights = call.check("head_weights", inputs["head_weights"], values.shape[:-1], _PLAIN)
        weights = call.rows("head_weights", _by_head(weights, values), (tokens, heads), _PLAIN)
        call.point(t, "head_weights", "head_weights", weights)
        t.head_weight_format, t.head_weights_stride = format_of(weights), weights.stride(0)
        t.head_factor = call.positive("head_factor")
        call.packed(t, "folded", "weights", values.shape[:-1], FLOAT32)
    return args


def _describe(call: Description) -> Launch:
    context, args = call.context, prepare_args(call)
    has_rows = call.inputs["values"].shape[:-1].numel() > 0
    return (lambda _, stream: context.prepare(args, stream)) if has_rows else do_nothing


def _allocate(inputs: Inputs) -> None:
    require_tensor("values", inputs.get("values"), 2)
    if "cache" in inputs:
        return
    values, width = inputs["values"], _width(inputs)
    rows = values.shape[:-1]
    if "out" not in inputs:
        dtype = inputs.get("out_dtype", values.dtype)
        inputs["out"] = values.new_empty(
            (*rows, width // (2 if dtype == _E2M1 else 1)), dtype=dtype
        )
    if "head_weights" in inputs and "weights" not in inputs:
        inputs["weights"] = values.new_empty(rows, dtype=torch.float32)
    is_e4m3 = inputs["out"].dtype in E4M3
    folds = is_e4m3 and "head_weights" in inputs and _group_size(inputs) == width
    if (
        "scales" in inputs
        or inputs["out"].dtype in _PLAIN
        or (folds and "scales_dtype" not in inputs)
    ):
        return
    dtype = inputs.get("scales_dtype", torch.float32 if is_e4m3 else torch.int32)
    inputs["scales"] = values.new_empty((*rows, _scale_words(inputs, dtype)), dtype=dtype)


_prepare = Operator(
    "prepare",
    {"values": Tensor},
    PrepareOptions,
    ["out", "scales", "weights", "cache", "cache_rope", "state"],
    _describe,
    _allocate,
)


def prepare(values: Tensor, **options: Unpack[PrepareOptions]) -> Prepared:
    """Takes rows of [tokens, heads, width] or [tokens, width] through one transform of prepare.h.

    Nothing is rounded before the result. Without a cache, a token that is left out gives zeros.
    """
    results = _prepare(values, given(options, values=values))
    return Prepared(results.get("out"), results.get("scales"), results.get("weights"))
