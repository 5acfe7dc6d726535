"""Describes PyTorch's tensors to libmla, which cannot check their types and sizes itself."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._abi import AppendArgs, Backend, Cache, CacheStrides, Encoding, Format, Strides
from ._context import Context

__all__ = [
    "FORMATS",
    "HALVES",
    "Call",
    "cache_append",
    "context_for",
    "current_stream",
    "strides_of",
]

FORMATS = {
    torch.bfloat16: (Format.BF16, Encoding.OCP),
    torch.float16: (Format.FP16, Encoding.OCP),
    torch.float8_e4m3fn: (Format.E4M3, Encoding.OCP),
    torch.float8_e4m3fnuz: (Format.E4M3, Encoding.FNUZ),
    torch.float8_e5m2: (Format.E5M2, Encoding.OCP),
}
HALVES = (torch.bfloat16, torch.float16)
_CACHE_TYPES = (*FORMATS, torch.uint8, torch.int8)

# By the bytes in a token: the format, and the values in a token.
_BLOCK_FORMATS = {
    656: (Format.FP8_656, 576),
    584: (Format.FP8_584, 512),
    528: (Format.FP8_528, 512),
    288: (Format.FP4_288, 512),
    132: (Format.FP8_132, 128),
}

Shape = Sequence[int | None]  # None is any size


@cache
def _shared_context(backend: Backend, index: int, cpu_threads: int) -> Context:
    return Context(backend, index, cpu_threads)


# A forked child makes its own contexts, since it has none of its parent's threads.
os.register_at_fork(after_in_child=_shared_context.cache_clear)


def context_for(device: torch.device) -> Context:
    """The process's context for a device. On the CPU it has as many threads as PyTorch."""
    if device.type == "cpu":
        return _shared_context(Backend.CPU, 0, torch.get_num_threads())
    if device.type != "cuda":
        raise ValueError(f"the tensors are on {device}; they must be on cpu or cuda")
    index = torch.cuda.current_device() if device.index is None else device.index
    return _shared_context(Backend.HIP if torch.version.hip else Backend.CUDA, index, 0)


# The public way makes an object first, which takes as long as a launch.
_raw_stream = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda index: torch.cuda.current_stream(index).cuda_stream,
)


def current_stream(device: torch.device) -> int:
    """Of a tensor's device."""
    return 0 if device.type == "cpu" else _raw_stream(device.index)


def refuse_tracing() -> None:
    """Raises under a tracer, which would record a graph with no libmla call in it."""
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    if torch._C._is_tracing() or (proxies and proxies.get_innermost_proxy_mode()):
        raise NotImplementedError(
            "libmla's calls cannot be traced by make_fx, torch.export or torch.jit.trace"
        )


def refuse_autograd(inputs: Mapping[str, object]) -> None:
    """Raises if a call with these inputs would silently lose a gradient, or is being traced."""
    refuse_tracing()
    is_forward_mode = forward_ad._current_level >= 0
    if not is_forward_mode and not torch.is_grad_enabled():
        return
    for name, x in inputs.items():
        if isinstance(x, Tensor) and (
            (x.requires_grad and torch.is_grad_enabled())
            or (is_forward_mode and forward_ad.unpack_dual(x).tangent is not None)
        ):
            raise NotImplementedError(
                f"{name} requires a gradient, and libmla has no backward pass; call it under "
                f"torch.no_grad(), or detach {name}"
            )


def _has_plain_strides(tensor: Tensor) -> bool:
    """libmla reads a stride of 0 as packed, and has none for the last axis."""
    strides, sizes = tensor.stride(), tensor.shape
    if strides[-1] != 1 and sizes[-1] > 1:
        return False
    return 0 not in strides or all(s != 0 or n <= 1 for s, n in zip(strides, sizes, strict=True))


class Call:
    """The tensors of one call, which goes on their device's current stream.

    It holds whatever it copies or allocates, so keep it until the call has been made.
    """

    def __init__(self, device: torch.device) -> None:
        refuse_tracing()
        self.device = device
        self.context = context_for(device)
        self.stream = current_stream(device)
        self._held: list[Tensor] = []

    def check(self, name: str, tensor: object, shape: Shape, types: Collection[object]) -> Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
        if tensor.dtype not in types:
            raise TypeError(f"{name} is {tensor.dtype}; it must be {' or '.join(map(str, types))}")
        if tensor.device != self.device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on {self.device}")
        sizes = tensor.shape
        if len(sizes) == len(shape):
            for size, wanted in zip(sizes, shape, strict=True):
                if wanted is not None and size != wanted:
                    break
            else:
                return tensor
        expected = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} has the shape {list(sizes)}; it must be [{expected}]")

    def rows(self, name: str, given: object, shape: Shape, types: Collection[object]) -> Tensor:
        """An input, copied if libmla cannot take its strides."""
        tensor = self.check(name, given, shape, types)
        return tensor if _has_plain_strides(tensor) else self._hold(tensor.contiguous())

    def array(self, name: str, tensor: object, size: int, dtype: torch.dtype = torch.int32) -> int:
        """The address of an optional input of one axis."""
        return 0 if tensor is None else self.rows(name, tensor, (size,), (dtype,)).data_ptr()

    def scale(self, name: str, tensor: Tensor | None) -> int:
        """The address of an optional single float."""
        return self.array(
            name, tensor.flatten() if isinstance(tensor, Tensor) else tensor, 1, torch.float32
        )

    def scratch(self, size: int) -> int:
        return self._hold(torch.empty(size, dtype=torch.uint8, device=self.device)).data_ptr()

    def cache(self, name: str, given: object, d_qk: int, d_v: int = 0) -> Cache:
        """Of [pages, page_size, kv_heads, d_qk], or with the bytes of a block format's token last."""
        tensor = self.check(name, given, (None,) * 4, _CACHE_TYPES)
        pages, page_size, kv_heads, width = tensor.shape
        page, token, head, _ = tensor.stride()
        if kv_heads == 0 or width == 0 or (pages > 0 and not _has_plain_strides(tensor)):
            raise ValueError(
                f"{name} has the shape {list(tensor.shape)} and the strides {list(tensor.stride())}; "
                "its rows must be contiguous, and neither empty nor broadcast"
            )
        stored, encoding = FORMATS.get(tensor.dtype, (None, Encoding.OCP))
        if stored is None or width != d_qk:
            stored, values = _BLOCK_FORMATS.get(width, (None, 0))
            if stored is None or values != d_qk or tensor.element_size() != 1:
                raise ValueError(
                    f"{name} has rows of {width} {tensor.dtype}; they must be {d_qk} floating-point "
                    "values, or the bytes of a block format of that width"
                )
        return Cache(
            format=stored,
            encoding=encoding,
            num_pages=pages,
            page_size=page_size,
            kv_heads=kv_heads,
            d_qk=d_qk,
            d_v=d_v,
            data=tensor.data_ptr(),
            strides=CacheStrides(page=page, token=token, head=head),
        )

    def holds_copies(self) -> bool:
        return bool(self._held)

    def _hold(self, tensor: Tensor) -> Tensor:
        self._held.append(tensor)
        return tensor


def strides_of(tensor: Tensor) -> Strides:
    """Of [batch, tokens, heads, width], or of [tokens, heads, width]."""
    *request, token, head, _ = tensor.stride()
    return Strides(request=sum(request), token=token, head=head)


def cache_append(cache: Tensor, keys: Tensor, slots: Tensor, scale: Tensor | None = None) -> None:
    """Quantizes keys, [tokens, kv_heads, d_qk], and writes them to their int32 slots of a cache.

    A slot is page * page_size + offset, and a negative one is skipped. `scale` is an FP8 cache's.
    """
    refuse_autograd({"keys": keys, "cache": cache, "scale": scale})
    call = Call(cache.device)
    keys = call.rows("keys", keys, (None,) * 3, HALVES)
    described = call.cache("cache", cache, keys.shape[2])
    described.scale = call.scale("scale", scale)
    call.check("keys", keys, (None, described.kv_heads, None), HALVES)
    args = AppendArgs(
        format=FORMATS[keys.dtype][0],
        cache=ctypes.pointer(described),
        tokens=len(keys),
        slots=call.array("slots", slots, len(keys)),
        keys=keys.data_ptr(),
        strides=strides_of(keys),
    )
    call.context.cache_append(args, call.stream)
