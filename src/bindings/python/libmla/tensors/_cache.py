"""Writing keys to a paged cache, and reading them back."""

from __future__ import annotations

from ctypes import pointer
from typing import TYPE_CHECKING, TypedDict

import torch
from torch import Tensor

from .._abi import AppendArgs, Cache, GatherArgs, RopePairing
from .._struct import Struct
from ._call import HALVES, formats_of
from ._description import Description, Inputs, Launch, do_nothing, format_of
from ._operator import Operator, given, require_tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CacheOptions(TypedDict, total=False):
    """A cache is [pages, page_size, kv_heads, row], or [pages, page_size, row] with one KV head.

    Its type and its row give its format. Bytes are e4m3 if a row has one for each value of a key.
    """

    cache_format: str | None  # such as "fp8_528_split", where several formats fit
    cache_fnuz: bool | None  # a cache of bytes holds FNUZ e4m3
    cache_scale: Tensor | None  # one float32; a 16-bit cache ignores it
    cache_rope: Tensor | None  # the keys' last values, in a cache of their own


class AppendOptions(CacheOptions, total=False):
    keys_rope: Tensor | None  # the keys' last values, if `keys` lacks them
    positions: Tensor | None  # [tokens] of int32 or int64: turns the last values before storing
    cos_sin: Tensor | None  # [positions, d_rope] of float32, bf16 or fp16
    rope_halves: bool | None  # pairs value i with i + d_rope / 2, and not 2i with 2i + 1


class GatherOptions(CacheOptions, total=False):
    page_offsets: Tensor | None  # [batch + 1], for a flat page table
    starts: Tensor | None  # [batch], the first key of each request to read
    out: Tensor | None
    out_rope: Tensor | None  # takes the keys' last values, which `out` then lacks
    out_dtype: torch.dtype | None


def _keys_and_cache(
    call: Description, args: Struct, name: str, strides: tuple[str, str], d_rope: int = 0
) -> tuple[Tensor, Cache]:
    """Describes plain keys in one tensor or two, and the cache that they go to or come from."""
    keys = call.tensor(name, (None,) * (2 if call.ndim(name) == 2 else 3), HALVES)
    parts, d_qk = {name: keys}, keys.shape[-1]
    if f"{name}_rope" in call.inputs:
        shape = (*keys.shape[:-1], d_rope or None)
        parts[f"{name}_rope"] = rope = call.tensor(f"{name}_rope", shape, (keys.dtype,))
        d_qk, d_rope = d_qk + rope.shape[-1], rope.shape[-1]
    cache = call.paged_cache("cache", d_qk, d_rope=d_rope)
    for (field, part), strides_field in zip(parts.items(), strides, strict=False):
        rows = part[:, None] if part.ndim == 2 else part
        call.check(field, rows, (None, cache.kv_heads, None), HALVES)
        if rows.shape[-1] > 0:
            call.strided(args, field, strides_field, field, rows)
    return keys, cache


def _describe_append(call: Description) -> Launch:
    inputs, args, d_rope = call.inputs, AppendArgs(), 0
    if "cos_sin" in inputs or "positions" in inputs:
        table = call.check("cos_sin", inputs.get("cos_sin"), (None, None), (torch.float32, *HALVES))
        call.check("positions", inputs.get("positions"), (None,), (torch.int32, torch.int64))
        args.max_positions, d_rope = table.shape
        if table.dtype in HALVES:
            args.cos_sin_format = format_of(table)
        field = "cos_sin_16" if table.dtype in HALVES else "cos_sin"
        call.packed(args, field, "cos_sin", table.shape, (table.dtype,))
        args.pairing = RopePairing.HALVES if inputs.get("rope_halves") else RopePairing.INTERLEAVED
    keys, cache = _keys_and_cache(call, args, "keys", ("strides", "rope_strides"), d_rope)
    args.format, args.cache, args.tokens = format_of(keys), pointer(cache), len(keys)
    for name in ("slots", "positions") if d_rope else ("slots",):
        call.integers(args, name, len(keys))
    context = call.context
    return (lambda _, stream: context.cache_append(args, stream)) if len(keys) else do_nothing


def _describe_gather(call: Description) -> Launch:
    args = GatherArgs()
    out, cache = _keys_and_cache(call, args, "out", ("out_strides", "out_rope_strides"))
    args.format, args.cache, args.out_tokens = format_of(out), pointer(cache), len(out)
    args.batch = call.groups(args, "out_offsets", "out_offsets")
    call.pages(args, args.batch)
    call.packed(args, "starts", "starts", (args.batch,))
    context = call.context
    return (lambda _, stream: context.cache_gather(args, stream)) if len(out) else do_nothing


def _allocate_gathered(inputs: Inputs) -> None:
    require_tensor("cache", inputs.get("cache"), 3)
    if "out" in inputs:
        return
    if "tokens" not in inputs:
        raise TypeError("tokens and out are None; one of them must give the result's size")
    cache = inputs["cache"]
    fitting = formats_of(cache, inputs.get("cache_format"))
    width = fitting[0][1] if fitting else cache.shape[-1]
    width += inputs["cache_rope"].shape[-1] if "cache_rope" in inputs else 0
    width -= inputs["out_rope"].shape[-1] if "out_rope" in inputs else 0
    dtype = inputs.get("out_dtype", cache.dtype if cache.dtype in HALVES else torch.bfloat16)
    inputs["out"] = cache.new_empty((inputs["tokens"], *cache.shape[2:-1], width), dtype=dtype)


_append = Operator(
    "cache_append",
    {"cache": Tensor, "keys": Tensor, "slots": Tensor},
    AppendOptions,
    ["cache", "cache_rope"],
    _describe_append,
    lambda inputs: require_tensor("cache", inputs.get("cache")),
)
_gather = Operator(
    "cache_gather",
    {"cache": Tensor, "page_table": Tensor, "out_offsets": Tensor, "tokens": int},
    GatherOptions,
    ["out", "out_rope"],
    _describe_gather,
    _allocate_gathered,
)


def cache_append(
    cache: Tensor,
    keys: Tensor,
    slots: Tensor,
    scale: Tensor | None = None,
    **options: Unpack[AppendOptions],
) -> None:
    """Quantizes keys, [tokens, kv_heads, d_qk] or [tokens, d_qk], and writes them to their slots.

    A slot is page * page_size + offset, in int32 or int64, and a negative one is skipped. `scale` is
    short for `cache_scale`.
    """
    _append(cache, given(options, cache=cache, keys=keys, slots=slots, cache_scale=scale))


def cache_gather(
    cache: Tensor,
    page_table: Tensor,
    out_offsets: Tensor,
    tokens: int | None = None,
    **options: Unpack[GatherOptions],
) -> Tensor:
    """Dequantizes request r's keys into the rows out_offsets[r] to out_offsets[r + 1] of the result.

    Without `out`, the result has `tokens` rows, and an axis of KV heads if the cache has one.
    """
    ranges = {"page_table": page_table, "out_offsets": out_offsets, "tokens": tokens}
    out: Tensor = _gather(cache, given(options, cache=cache, **ranges))["out"]
    return out
