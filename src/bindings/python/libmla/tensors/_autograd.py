"""Joins an operator to its backward pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._description import Inputs
from ._operator import Operator
from ._tracing import refuse_autograd


class Differentiable(NamedTuple):
    """Is called as its operator is."""

    operator: Operator
    inputs: Sequence[str]  # those that get a gradient; the first gives the device
    results: Sequence[str]  # those that pass one on
    # Takes the forward call's inputs and results, and the gradient of result x as d_x. Returns the
    # gradient of each of `inputs` that the call has.
    backward: Callable[[Inputs], Mapping[str, Tensor]]
    # Returns why the backward pass cannot take a call, or None.
    lacks: Callable[[Inputs], str | None] = lambda _: None

    def __call__(self, first: Tensor, inputs: Inputs) -> Inputs:
        wanted = [name for name in self.inputs if getattr(inputs.get(name), "requires_grad", False)]
        if not wanted or not torch.is_grad_enabled():
            return self.operator(first, inputs)
        if (reason := self.lacks(inputs)) is not None:
            raise NotImplementedError(
                f"{wanted[0]} requires a gradient, and the backward pass does not take {reason}"
            )
        given = {name: inputs[name] for name in self.operator.outputs if name in inputs}
        tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
        options = {name: x for name, x in inputs.items() if name not in tensors}
        refuse_autograd(
            {n: x for n, x in tensors.items() if n not in self.inputs and n not in given}
        )

        for name, x in list(tensors.items()):
            if name in given:
                tensors[name] = x.detach()  # the operator writes a copy of it
            elif any(x is result for result in given.values()):
                tensors[name] = x.clone()  # the backward pass needs it as it was
            else:
                tensors[name] = x.view_as(x)  # torch.compile takes no tensor twice
        names = (*given, *(name for name in self.always() if name not in given))
        apply: Any = _Recorded.apply
        results = apply(self, options, tuple(tensors), names, *tensors.values())
        for name, result in zip(names, results, strict=True):
            inputs[name] = given[name].copy_(result) if name in given else result
        return inputs

    def always(self) -> list[str]:
        """The results that the operator allocates if it is not given them."""
        return [name for name in self.results if name in ("out", "lse")]


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Differentiable,
        options: Inputs,
        names: tuple[str, ...],
        result_names: tuple[str, ...],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        own = {
            name: x.clone() if name in result_names else x
            for name, x in zip(names, tensors, strict=True)
        }
        done = call.operator(own[call.inputs[0]], {**options, **own})
        saved = (*(name for name in names if name not in result_names), *call.always())
        ctx.call, ctx.options, ctx.names, ctx.result_names = call, options, names, result_names
        ctx.saved_names = saved
        ctx.save_for_backward(*(done[name] for name in saved))
        ctx.mark_non_differentiable(
            *(done[name] for name in result_names if name not in call.results)
        )
        return tuple(done[name] for name in result_names)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        inputs = {**ctx.options, **dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))}
        for name, gradient in zip(ctx.result_names, incoming, strict=True):
            if name in ctx.call.results:
                inputs[f"d_{name}"] = gradient
        gradients = ctx.call.backward(inputs)
        return None, None, None, None, *(gradients.get(name) for name in ctx.names)
