"""Loads libmla.so: the one that MLA_LIBRARY names, or else the package's own."""

import ctypes
import os
from pathlib import Path

from ._abi import FUNCTIONS


class Error(RuntimeError):
    """A call failed, and left its outputs untouched. `status` is a value of `Status`."""

    status: int


def _load() -> ctypes.CDLL:
    path = os.environ.get("MLA_LIBRARY") or Path(__file__).with_name("libmla.so")
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, *parameters) in FUNCTIONS.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, parameters
    except (OSError, AttributeError) as error:
        hint = "install libmla with pip, or set MLA_LIBRARY to the path of a libmla.so"
        raise ImportError(f"{error}; {hint}") from error
    return library


lib = _load()


def check(status: int) -> None:
    if status != 0:
        error = Error(f"{lib.mla_status_name(status).decode()}: {lib.mla_last_error().decode()}")
        error.status = status
        raise error
