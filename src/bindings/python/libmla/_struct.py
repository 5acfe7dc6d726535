"""ctypes structures that are declared, and type-checked, as dataclasses are."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: Any) -> Callable[[type], type]:
        return lambda cls: cls


Pointer = ctypes._Pointer


def field(*, default: Any) -> Any:
    """Takes a field's ctype, whose zero is its default."""
    return default


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
class Struct(ctypes.Structure):
    """Sets its own struct_size, and refuses a field that it does not have."""

    __slots__ = ()

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        if self._fields_[0][0] == "struct_size":
            self.__setattr__("struct_size", ctypes.sizeof(self))


S = TypeVar("S", bound=type[Struct])


def struct(cls: S) -> S:
    cls._fields_ = [(name, vars(cls)[name]) for name in cls.__annotations__]
    return cls
