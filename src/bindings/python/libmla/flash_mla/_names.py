"""Puts FlashMLA's names for the arguments into the errors of libmla.tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping


def rename(error: Exception, names: Mapping[str, str]) -> None:
    error.args = (re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error)),)
