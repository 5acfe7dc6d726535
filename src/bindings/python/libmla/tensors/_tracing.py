"""Tells an eager call from one that PyTorch is tracing or differentiating."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# PyTorch 2.2 has only the private name.
_is_compiling: Callable[[], bool] = getattr(
    torch.compiler, "is_compiling", torch._utils.is_compiling
)
_unpack_dual: Callable[[Tensor], Any] = forward_ad.unpack_dual
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_tracing() -> bool:
    """Whether a compiler, a tracer or a dispatch mode is watching this thread's operators."""
    return (
        _is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_eager(tensor: Tensor) -> bool:
    """Whether a call with this tensor has real data, and may skip PyTorch's dispatcher."""
    return not is_tracing() and type(tensor) in _PLAIN_TYPES and not tensor.is_meta


def refuse_jit_trace() -> None:
    """torch.jit.trace cannot record an operator that only writes its arguments."""
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call, unused-ignore]
        raise NotImplementedError("torch.jit.trace cannot record libmla's calls; use torch.export")


def is_forward_mode() -> bool:
    """Whether tensors may carry forward-mode gradients."""
    return forward_ad._current_level >= 0


def refuse_autograd(inputs: Mapping[str, object]) -> None:
    """Raises if a call with these inputs would silently lose a gradient."""
    for name, x in inputs.items():
        if isinstance(x, list):
            refuse_autograd({f"{name}[{index}]": each for index, each in enumerate(x)})
        elif isinstance(x, Tensor) and (
            (x.requires_grad and torch.is_grad_enabled())
            or (is_forward_mode() and _unpack_dual(x).tangent is not None)
        ):
            raise NotImplementedError(
                f"{name} requires a gradient, which this call cannot give it; call it under "
                f"torch.no_grad(), or detach {name}"
            )
