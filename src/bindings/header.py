"""Reads the enums, structs and functions of libmla's C headers."""

import re
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path


@dataclass(frozen=True)
class Variable:
    """A field, a parameter or a result."""

    name: str
    base: str  # the type without const and *
    pointers: tuple[bool, ...]  # from the innermost: whether each points to const

    @staticmethod
    def parse(declaration: str) -> "Variable":
        *kind, name = re.findall(r"\w+|\*", declaration)
        base = next(word for word in kind if word != "const")
        levels = " ".join(kind).split("*")[:-1]
        return Variable(name, base, tuple("const" in level for level in levels))


@dataclass(frozen=True)
class Enum:
    name: str
    prefix: str  # of all its constants
    values: dict[str, int]
    is_flags: bool  # those have no typedef


@dataclass(frozen=True)
class Function:
    result: Variable  # which has the function's name
    parameters: list[Variable]


class Header:
    def __init__(self, folder: Path) -> None:
        text = "".join(path.read_text() for path in sorted(folder.glob("*.h")))
        text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
        self.enums: dict[str, Enum] = {}
        for name, body in re.findall(
            r"(?:typedef int32_t (\w+);\s*)?enum \{(.*?)\}", text, re.DOTALL
        ):
            values = {key: int(value) for key, value in re.findall(r"(\w+) = (\d+)", body)}
            prefix = commonprefix(list(values)).rpartition("_")[0]
            enum = Enum(name or prefix.lower(), prefix + "_", values, not name)
            self.enums[enum.name] = enum
        self.structs: dict[str, list[Variable]] = {
            name: [Variable.parse(field) for field in body.split(";")[:-1]]
            for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.DOTALL)
        }
        self.functions = [
            Function(
                Variable.parse(head),
                [Variable.parse(each) for each in tail.split(",") if each != "void"],
            )
            for head, tail in re.findall(
                r"^MLA_API ([^(]+)\((.*?)\);", text, re.DOTALL | re.MULTILINE
            )
        ]


def camel_case(name: str) -> str:
    """Without the library's prefix. An underscore between digits stays."""
    words = name.lower().removeprefix("mla_").title()
    words = re.sub(r"(?<=\d)[A-Z]", lambda letter: letter[0].lower(), words)
    return re.sub(r"(?<!\d)_|_(?!\d)", "", words)
