"""Reads the enums, structs and functions of libmla's C headers, through libclang."""

import re
from dataclasses import dataclass
from os.path import commonprefix
from pathlib import Path

from clang.cindex import Cursor, CursorKind, Diagnostic, Index, Type, TypeKind


@dataclass(frozen=True)
class Variable:
    """A field, a parameter or a result."""

    name: str
    base: str  # the type without const and *
    pointers: tuple[bool, ...]  # from the innermost: whether each points to const

    @staticmethod
    def of(cursor: Cursor, kind: Type) -> "Variable":
        pointers: list[bool] = []
        while kind.kind == TypeKind.POINTER:
            kind = kind.get_pointee()
            pointers.insert(0, kind.is_const_qualified())
        base = kind.spelling.removeprefix("const ")
        if not base.isidentifier() or cursor.is_bitfield():
            raise ValueError(
                f"{cursor.location.file}:{cursor.location.line}: {cursor.spelling} is neither of a "
                "named type nor a pointer to one, which is all that the bindings can express"
            )
        return Variable(cursor.spelling, base, tuple(pointers))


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

    @staticmethod
    def of(cursor: Cursor, result: Type) -> "Function":
        parameters = [each for each in cursor.get_children() if each.kind == CursorKind.PARM_DECL]
        return Function(
            Variable.of(cursor, result), [Variable.of(each, each.type) for each in parameters]
        )


def declarations(folder: Path) -> list[Cursor]:
    """Those of a folder's headers, which include each other as <mla/NAME.h>, in order."""
    paths = sorted(folder.resolve().glob("*.h"))
    source = "".join(f'#include "{path}"\n' for path in paths)
    unit = Index.create().parse("all.c", ["-std=c99", f"-I{folder}/.."], [("all.c", source)])
    if errors := [str(each) for each in unit.diagnostics if each.severity >= Diagnostic.Error]:
        raise ValueError("\n".join(errors))
    return [
        cursor
        for cursor in unit.cursor.get_children()
        if Path(str(cursor.location.file)).resolve() in paths
    ]


class Header:
    def __init__(self, folder: Path) -> None:
        self.enums: dict[str, Enum] = {}
        self.structs: dict[str, list[Variable]] = {}
        self.functions: list[Function] = []
        self.callbacks: dict[str, Function] = {}  # typedefs of pointers to functions
        typedef = ""  # an enum's type is the int32_t that is declared just before it
        for cursor in declarations(folder):
            if cursor.kind == CursorKind.ENUM_DECL:
                values = {each.spelling: each.enum_value for each in cursor.get_children()}
                prefix = commonprefix(list(values)).rpartition("_")[0]  # noqa: RUF071
                enum = Enum(typedef or prefix.lower(), prefix + "_", values, not typedef)
                self.enums[enum.name] = enum
            elif cursor.kind == CursorKind.STRUCT_DECL and cursor.is_definition():
                fields = cursor.type.get_fields()
                self.structs[cursor.spelling] = [Variable.of(each, each.type) for each in fields]
            elif cursor.kind == CursorKind.FUNCTION_DECL:
                self.functions.append(Function.of(cursor, cursor.result_type))
            is_typedef = cursor.kind == CursorKind.TYPEDEF_DECL
            if is_typedef and cursor.underlying_typedef_type.kind == TypeKind.POINTER:
                result = cursor.underlying_typedef_type.get_pointee().get_result()
                self.callbacks[cursor.spelling] = Function.of(cursor, result)
            is_int = is_typedef and cursor.underlying_typedef_type.spelling == "int32_t"
            typedef = cursor.spelling if is_int else ""


def camel_case(name: str) -> str:
    """Without the library's prefix. An underscore between digits stays."""
    words = name.lower().removeprefix("mla_").title()
    words = re.sub(r"(?<=\d)[A-Z]", lambda letter: letter[0].lower(), words)
    return re.sub(r"(?<!\d)_|_(?!\d)", "", words)
