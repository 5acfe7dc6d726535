"""The C structs of one call, which later calls with tensors of the same layout use again.

Filling in the structs takes Python far longer than a GPU takes to run a short call. A description
notes which field holds the address of which input, so a later call sets only those fields.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from enum import IntEnum
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._abi import Cache, CacheStrides, Encoding, Format, Strides
from .._context import Needs
from .._struct import Struct
from ._call import FORMATS, Call, Shape, has_plain_strides, strides_of

Inputs = dict[str, Any]  # a call's tensors and options by name; none is None
Launch = Callable[[Inputs, int], None]  # takes the inputs and the stream
Args = TypeVar("Args", bound=Struct)

INT32 = (torch.int32,)
FLOAT32 = (torch.float32,)
E4M3 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)


def format_of(tensor: Tensor) -> Format:
    return Format.FP32 if tensor.dtype == torch.float32 else FORMATS[tensor.dtype][0]


def do_nothing(inputs: Inputs, stream: int) -> None:
    """The launch of a call whose outputs are empty."""


class Description(Call):
    """Checks a call's inputs, and puts them in fields of structs."""

    def __init__(self, device: torch.device, inputs: Inputs, outputs: Collection[str]) -> None:
        self._open(device)
        self.inputs = inputs
        self.bindings: list[tuple[Struct, str, str]] = []  # a struct, its field, and an input
        self._outputs = outputs
        self._ragged = False
        self._token_axes: tuple[int, ...] = ()

    def holds_copies(self) -> bool:
        """Whether an input had to be copied, so that the description serves one call only."""
        return bool(self._held)

    def part(
        self, inputs: Inputs, names: dict[str, str], describe: Callable[[Description], Args]
    ) -> Args:
        """Describes another operator's arguments from `inputs`, which are views of this call's.

        `names` gives this call's name for those that have another.
        """
        inner = Description(self.device, inputs, ())
        inner._held = self._held
        args = describe(inner)
        self.bindings += [
            (owner, field, names.get(name, name)) for owner, field, name in inner.bindings
        ]
        return args

    def ndim(self, name: str) -> int:
        return int(self.inputs[name].ndim) if name in self.inputs else 0

    def tensor(self, name: str, shape: Shape, types: Collection[object]) -> Tensor:
        """A required input or output whose last axis is contiguous."""
        return self.plain(name, self.check(name, self.inputs.get(name), shape, types))

    def point(self, struct: Struct, field: str, name: str, tensor: Tensor) -> None:
        """Sets a field to the address of `tensor`, which is the named input or a view of it."""
        if tensor.numel() > 0:
            setattr(struct, field, tensor.data_ptr())
            self.bindings.append((struct, field, name))

    def packed(
        self, struct: Struct, field: str, name: str, shape: Shape, types: Collection[object] = INT32
    ) -> None:
        """Points a field at an optional tensor that has no strides of its own."""
        if name in self.inputs:
            tensor = self.check(name, self.inputs[name], shape, types)
            self.point(struct, field, name, tensor if tensor.is_contiguous() else self.copy(name))

    def integers(self, struct: Struct, name: str, size: int) -> None:
        """Points a field, or its 64-bit form, at the input of the same name."""
        array = self.check(name, self.inputs.get(name), (size,), (torch.int32, torch.int64))
        field = f"{name}_64" if array.dtype == torch.int64 else name
        self.packed(struct, field, name, array.shape, (array.dtype,))

    def factor(self, struct: Struct, field: str, name: str) -> None:
        """Points a field at an optional single float, with any number of axes."""
        self.packed(struct, field, name, (1,) * self.ndim(name), FLOAT32)

    def table(
        self, struct: Struct, field: str, name: str, shape: Shape, types: Collection[object] = INT32
    ) -> int:
        """Points a field at evenly spaced rows. Returns their stride, or 0 for a single row."""
        tensor = self.tensor(name, shape, types)
        rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]
        if rows.data_ptr() != tensor.data_ptr():
            rows = self.copy(name).flatten(0, -2)
        self.point(struct, field, name, rows)
        return rows.stride(0) if len(rows) > 1 else 0

    def strided(
        self, struct: Struct, field: str, strides_field: str, name: str, rows: Tensor
    ) -> None:
        """Points a field at [batch, tokens, heads, width] or [tokens, heads, width]."""
        rows = self.plain(name, rows)
        self.point(struct, field, name, rows)
        setattr(struct, strides_field, strides_of(rows))

    def queries(self, args: Any, types: Collection[object]) -> Tensor:
        """Describes `q` and its lengths, which attention and selection have in the same fields."""
        self._ragged = "q_offsets" in self.inputs
        axes = 3 if self._ragged or self.ndim("q") < 4 else 4
        q = self.check("q", self.inputs.get("q"), (None,) * axes, types)
        self._token_axes = tuple(q.shape[:-2])
        if self._ragged:
            args.batch, args.q_tokens = self.groups(args, "q_offsets", "q_offsets"), len(q)
        else:
            args.batch, args.q_len = len(q), q.shape[1] if axes == 4 else 1
        args.heads = q.shape[-2]
        args.q_format, args.q_encoding = FORMATS.get(q.dtype, (Format.FP32, Encoding.OCP))
        self.strided(args, "q", "q_strides", "q", self.by_request(q))
        return q

    def groups(self, struct: Struct, field: str, name: str) -> int:
        """Points a field at the offsets of consecutive groups, and returns how many there are."""
        count = len(self.check(name, self.inputs.get(name), (None,), INT32)) - 1
        self.packed(struct, field, name, (max(count, 0) + 1,))
        return count

    def for_tokens(self, *sizes: int | None) -> Shape:
        """The shape of a tensor that has these sizes for each query token."""
        return (*self._token_axes, *sizes)

    def by_request(self, tensor: Tensor) -> Tensor:
        """Adds the axis of q_len to a tensor that has one token for each request."""
        return tensor if self._ragged or len(self._token_axes) == 2 else tensor.unsqueeze(1)

    def per_head(self, struct: Struct, field: str, name: str, values: Tensor) -> None:
        """Points a field at one number for each query token and head, with any strides."""
        self.strided(struct, field, f"{field}_strides", name, self.by_request(values)[..., None])

    def index_lists(self, struct: Any, name: str) -> int:
        """Describes a list of keys for each query token, and returns their size."""
        lists = self.by_request(self.tensor(name, self.for_tokens(None), INT32))
        *request, token, _ = lists.stride()
        self.point(struct, "indices", name, lists)
        struct.strides = Strides(request=sum(request), token=token)
        return lists.shape[-1]

    def paged_cache(self, name: str, d_qk: int, d_v: int = 0, d_rope: int = 0) -> Cache:
        """Describes a cache with the options that are named after it, such as its scale."""
        inputs, rope_name = self.inputs, f"{name}_rope"
        rope_width = inputs[rope_name].shape[-1] if self.ndim(rope_name) > 0 else 0
        format_name = inputs.get(f"{name}_format")
        cache = self.cache(name, inputs.get(name), d_qk - rope_width, d_v, format_name)
        cache.d_qk, cache.d_rope = d_qk, d_rope or rope_width
        self.point(cache, "data", name, inputs[name])
        self.factor(cache, "scale", f"{name}_scale")
        if inputs.get(f"{name}_fnuz"):
            cache.encoding = Encoding.FNUZ
        if rope_name in inputs:
            shape = (*inputs[name].shape[:-1], cache.d_rope)
            rope = self.check(rope_name, inputs[rope_name], shape, (inputs[name].dtype,))
            strides = self.cache(rope_name, rope, rope_width).strides
            cache.rope_strides = CacheStrides.from_buffer_copy(strides)
            self.point(cache, "rope", rope_name, rope)
        return cache

    def pages(self, struct: Any, batch: int, prefix: str = "") -> None:
        """Describes a page table with a row for each request, or a flat one with page_offsets."""
        name, offsets = f"{prefix}page_table", f"{prefix}page_offsets"
        self.packed(struct, "page_offsets", offsets, (batch + 1,))
        shape = (None,) if offsets in self.inputs else (batch, None)
        struct.page_table_stride = self.table(struct, "page_table", name, shape)
        struct.page_table_len = self.inputs[name].shape[-1]

    def lengths(self, struct: Struct, batch: int, prefix: str = "") -> None:
        name = f"{prefix}kv_lens"
        self.point(struct, "kv_lens", name, self.tensor(name, (batch,), INT32))

    def positive(self, name: str) -> Any:
        """An optional number. Its default is 0, so a 0 that the caller gave is an error."""
        if name in self.inputs and not self.inputs[name] > 0:
            raise ValueError(f"{name} is {self.inputs[name]}; it must be positive, or None")
        return self.inputs.get(name, 0)

    def choice(self, option: str, kind: type[IntEnum]) -> int:
        """An optional name of one of an enum's values. The default is 0."""
        name, names = self.inputs.get(option), kind.__members__
        if name is not None and name.upper() not in names:
            raise ValueError(f"{option} is {name!r}; it must be in {[n.lower() for n in names]}")
        return 0 if name is None else names[name.upper()]

    def kernel(self) -> bytes | None:
        return self.inputs["kernel"].encode() if "kernel" in self.inputs else None

    def with_workspace(
        self, args: Args, query: Callable[[Args], Needs], run: Callable[[Args, int], None]
    ) -> Launch:
        """A launch that takes its workspace from PyTorch's allocator, as a captured graph needs."""
        fields: Any = args
        new_empty = torch.empty(0, dtype=torch.uint8, device=self.device).new_empty
        size = fields.workspace_bytes = query(args).workspace_bytes

        def launch(inputs: Inputs, stream: int) -> None:
            workspace = new_empty(size)
            fields.workspace = workspace.data_ptr()
            run(args, stream)

        return launch

    def plain(self, name: str, tensor: Tensor) -> Tensor:
        """Returns a view of the named input, or a copy if the C API cannot take its strides."""
        if tensor.numel() == 0 or has_plain_strides(tensor):
            return tensor
        self._refuse_output(name)
        return self._hold(tensor.contiguous())

    def copy(self, name: str) -> Tensor:
        """Returns a contiguous copy of an input."""
        self._refuse_output(name)
        return self._hold(self.inputs[name].contiguous())

    def _refuse_output(self, name: str) -> None:
        if name in self._outputs:
            strides = list(self.inputs[name].stride())
            raise ValueError(f"{name} has the strides {strides}; pass a contiguous tensor")
