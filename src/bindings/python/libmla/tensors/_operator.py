"""Registers the operators of `torch.ops.libmla`, and runs them.

An operator returns nothing, and writes tensors that it is given. So its fake implementation is
empty, and its results are allocated beforehand with ordinary PyTorch calls. An eager call skips
the dispatcher, which would take longer than all the rest.
"""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, get_args, get_type_hints

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .._struct import Struct
from ._call import current_stream
from ._description import Description, Inputs, Launch
from ._tracing import is_eager, is_forward_mode, refuse_autograd, refuse_jit_trace

_library: Any = torch.library.Library("libmla", "DEF")  # type: ignore[no-untyped-call, unused-ignore]

# For each annotation: its name in a schema, and the values that it takes.
_KINDS: dict[object, tuple[str, type]] = {
    Tensor: ("Tensor?", Tensor),
    list: ("Tensor[]", list),
    bool: ("bool?", numbers.Integral),
    int: ("SymInt?", numbers.Integral),
    float: ("float?", numbers.Real),
    str: ("str?", str),
}
_SCALARS = {bool, int, float, str}
_MOST_KEPT = 1024


class _Prepared(NamedTuple):
    """What a call with the same options and layouts does again."""

    results: list[tuple[str, Callable[..., Tensor], tuple[object, ...]]]  # how to allocate each
    bindings: list[tuple[Struct, str, str]]
    launch: Launch
    overwritten: list[str]  # the outputs that the caller gives


class _Kept(threading.local):
    def __init__(self) -> None:
        self.calls: dict[object, _Prepared] = {}


_kept = _Kept()


def given(options: Mapping[str, object] | None = None, /, **more: object) -> Inputs:
    """The inputs of a call, less those that are None."""
    more.update(options or {})
    return {name: x for name, x in more.items() if x is not None}


def require_tensor(name: str, x: object, axes: int = 1) -> None:
    """Checks what a function needs of an input to allocate its results."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")
    if x.ndim < axes:
        raise ValueError(f"{name} has the shape {list(x.shape)}; it needs at least {axes} axes")


class Operator:
    """`parameters` are the function's positional ones, and `options` is a TypedDict of the rest.

    `allocate` adds the results that the caller did not give to a call's inputs. They are contiguous.
    `without` names options that the operator lacks.
    """

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, type],
        options: type,
        outputs: Sequence[str],
        describe: Callable[[Description], Launch],
        allocate: Callable[[Inputs], None] = lambda _: None,
        without: Collection[str] = (),
    ) -> None:
        self._allocate = allocate
        self._name, self.outputs, self._describe = name, tuple(outputs), describe
        hints = {
            key: get_args(hint)[0]
            for key, hint in get_type_hints(options).items()
            if key not in without
        }
        self._kinds = {
            key: _KINDS[kind] for key, kind in {**parameters, **hints}.items() if kind in _KINDS
        }
        self._allocation_options = [key for key in hints if key not in self._kinds]
        # PyTorch allows a schema 64 arguments, all of which attention has.
        schema = ", ".join(map(self._declare, self._kinds))
        _library.define(f"{name}({schema}) -> ()")
        _library.impl(name, self._run_dispatched, "CompositeExplicitAutograd")
        _library.impl(name, lambda *_: None, "Meta")
        self._overload = getattr(torch.ops.libmla, name).default

    def __call__(self, first: Tensor, inputs: Inputs) -> Inputs:
        """`first` is one of the inputs, and gives the device. Returns the inputs and the results."""
        if is_eager(first):
            device = first.device
            return self.run(device, current_stream(device), inputs)
        refuse_jit_trace()
        refuse_autograd(inputs)
        self._allocate(inputs)
        for name in self._allocation_options:
            inputs.pop(name, None)
        self._overload(**inputs)
        return inputs

    def _declare(self, name: str) -> str:
        kind = self._kinds[name][0]
        if name in self.outputs:
            kind = f"Tensor(a{self.outputs.index(name)}!)?"
        return f"{kind} {name}=None" if kind.endswith("?") else f"{kind} {name}"

    def _run_dispatched(self, *values: object) -> None:
        inputs = given(dict(zip(self._kinds, values, strict=False)))
        device = next(x.device for x in inputs.values() if isinstance(x, Tensor))
        self.run(device, current_stream(device), inputs)

    def run(self, device: torch.device, stream: int, inputs: Inputs) -> Inputs:
        """An eager call."""
        key: list[object] = [self, torch.get_num_threads(), *inputs]
        may_differentiate = is_forward_mode()
        for name, x in list(inputs.items()):
            if type(x) in _SCALARS:
                key.append(x)
            elif isinstance(x, Tensor):
                key += x.shape, x.stride(), x.dtype, x.device
                may_differentiate |= x.requires_grad
            elif isinstance(x, list):
                inputs.update({f"{name}[{index}]": each for index, each in enumerate(x)})
                key.append(tuple((y.shape, y.stride(), y.dtype, y.device) for y in x))
                may_differentiate = True
            else:
                key.append(x)
        if may_differentiate:
            refuse_autograd(inputs)

        layout = tuple(key)
        if prepared := _kept.calls.get(layout):
            results, bindings, launch, overwritten = prepared
            for name, new_empty, sizes in results:
                inputs[name] = new_empty(*sizes)
            for struct, field, name in bindings:
                setattr(struct, field, inputs[name].data_ptr())
        else:
            # The description holds any copies of the inputs until the call has been made.
            description = Description(device, inputs, self.outputs)
            _, _, launch, overwritten = self._prepare(description, layout)
        launch(inputs, stream)

        # Autograd must notice if it had saved a tensor that the call has overwritten.
        for name in overwritten:
            if not inputs[name].is_inference():
                increment_version(inputs[name])
        return inputs

    def _prepare(self, description: Description, layout: object) -> _Prepared:
        inputs = description.inputs
        self._check_kinds(inputs)
        overwritten = [name for name in self.outputs if name in inputs]
        self._allocate(inputs)
        fresh = {
            name: inputs[name]
            for name in self.outputs
            if name in inputs and name not in overwritten
        }
        # PyTorch reads sizes faster as separate arguments.
        results = [
            (name, x.new_empty(0).new_empty, (*x.shape,) or ((),)) for name, x in fresh.items()
        ]
        launch = self._describe(description)
        description.inputs = {}
        prepared = _Prepared(results, description.bindings, launch, overwritten)
        if len(_kept.calls) == _MOST_KEPT:
            _kept.calls.clear()
        if not description.holds_copies():
            _kept.calls[layout] = prepared
        return prepared

    def _check_kinds(self, inputs: Inputs) -> None:
        for name, x in inputs.items():
            if name in self._allocation_options or name.endswith("]"):
                continue
            if name not in self._kinds:
                raise TypeError(f"{self._name}() got an unexpected keyword argument {name!r}")
            kind, accepted = self._kinds[name]
            if not isinstance(x, accepted):
                wanted = kind.rstrip("?").removeprefix("Sym").lower()
                raise TypeError(f"{name} is a {type(x).__name__}; it must be of type {wanted}")
