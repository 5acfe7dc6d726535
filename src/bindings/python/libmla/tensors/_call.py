"""Describes PyTorch's tensors to libmla, which cannot check their types and sizes itself."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from functools import cache

import torch
from torch import Tensor

from .._abi import Backend, Cache, CacheStrides, Encoding, Format, Strides
from .._context import Context
from ._tracing import is_tracing

FORMATS = {
    torch.bfloat16: (Format.BF16, Encoding.OCP),
    torch.float16: (Format.FP16, Encoding.OCP),
    torch.float8_e4m3fn: (Format.E4M3, Encoding.OCP),
    torch.float8_e4m3fnuz: (Format.E4M3, Encoding.FNUZ),
    torch.float8_e5m2: (Format.E5M2, Encoding.OCP),
}
HALVES = (torch.bfloat16, torch.float16)
_CACHE_TYPES = (*FORMATS, torch.uint8, torch.int8)

# The bytes and the values in a token. Of formats that agree in both, the first is the default.
_BLOCK_FORMATS = [
    (Format.FP8_656, 656, 576),
    (Format.FP8_584, 584, 512),
    (Format.FP8_528, 528, 512),
    (Format.FP8_528_SPLIT, 528, 512),
    (Format.FP8_528_F32, 528, 512),
    (Format.FP8_528_F32, 656, 512),  # the last 128 bytes of each row go unused
    (Format.FP4_288, 288, 512),
    (Format.FP4_288_SPLIT, 288, 512),
    (Format.FP8_132, 132, 128),
    (Format.FP8_132_SHUFFLED, 132, 128),
    (Format.FP8_132_MX, 132, 128),
    (Format.FP4_68, 68, 128),
    (Format.FP4_352, 352, 576),
]
_Q8_BYTES, _Q8_VALUES = 34, 32  # in a block of q8_0
_FORMAT_NAMES = {each.value: name.lower() for name, each in Format.__members__.items()}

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


def is_capturing(device: torch.device) -> bool:
    """Whether calls on this device are being recorded in a graph."""
    return device.type != "cpu" and torch.cuda.is_current_stream_capturing()


def formats_of(cache: Tensor, name: str | None) -> list[tuple[str, int]]:
    """The formats that a cache's type and row allow, or the named one, and a key's width in each."""
    width = cache.shape[-1]
    if cache.dtype in FORMATS:
        plain = [(_FORMAT_NAMES[FORMATS[cache.dtype][0]], width)]
    else:
        plain = [("e4m3", width), ("e5m2", width)]
    blocks = [
        (_FORMAT_NAMES[stored], values)
        for stored, size, values in _BLOCK_FORMATS
        if size == width and cache.dtype not in HALVES
    ]
    found = plain + blocks if cache.dtype in FORMATS else blocks + plain
    if cache.dtype not in FORMATS and width % _Q8_BYTES == 0:
        found.append(("q8_0", width // _Q8_BYTES * _Q8_VALUES))
    return [each for each in found if name is None or each[0] == name]


def has_plain_strides(tensor: Tensor) -> bool:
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
        if is_tracing():
            raise NotImplementedError(
                "a tracer cannot record calls to the C API; use the functions of libmla.tensors"
            )
        self._open(device)

    def _open(self, device: torch.device) -> None:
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
        return tensor if has_plain_strides(tensor) else self._hold(tensor.contiguous())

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

    def cache(
        self, name: str, given: object, d_qk: int, d_v: int = 0, format_name: str | None = None
    ) -> Cache:
        """Of [pages, page_size, kv_heads, row], or with no axis for one KV head.

        A row is d_qk values, or the bytes of a block format's token.
        """
        if isinstance(given, Tensor) and given.ndim == 3:
            given = given.unsqueeze(2)
        tensor = self.check(name, given, (None,) * 4, _CACHE_TYPES)
        pages, page_size, kv_heads, width = tensor.shape
        page, token, head, _ = tensor.stride()
        if kv_heads == 0 or width == 0 or (pages > 0 and not has_plain_strides(tensor)):
            raise ValueError(
                f"{name} has the shape {list(tensor.shape)} and the strides {list(tensor.stride())}; "
                "its rows must be contiguous, and neither empty nor broadcast"
            )
        fitting = [each for each, values in formats_of(tensor, format_name) if values == d_qk]
        if not fitting:
            allowed = ", ".join(f"{n} in {each}" for each, n in formats_of(tensor, None))
            raise ValueError(
                f"{name} has rows of {width} {tensor.dtype}, which do not hold keys of {d_qk} values "
                f"in {format_name or 'any format'}; they can hold {allowed}"
            )
        stored = Format[fitting[0].upper()]
        encoding = FORMATS.get(tensor.dtype, (stored, Encoding.OCP))[1]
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

    def _hold(self, tensor: Tensor) -> Tensor:
        self._held.append(tensor)
        return tensor


def strides_of(tensor: Tensor) -> Strides:
    """Of [batch, tokens, heads, width], or of [tokens, heads, width]."""
    *request, token, head, _ = tensor.stride()
    return Strides(request=sum(request), token=token, head=head)
