#!/usr/bin/env python3
"""Checks the headers and a library against baseline.txt, whose lines are promises.

With --add, appends what is new. A line is never changed or removed, since programs rely on it.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "../../src/bindings"))

from header import Header, Variable


def spell(variable: Variable) -> str:
    return variable.base + "".join(" const*" if const else "*" for const in variable.pointers)


def output_of(*command: str | Path) -> list[str]:
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True
    ).stdout.splitlines()


def statements(header: Header) -> Iterator[str]:
    """C that prints what the compiler makes of the structs and enums."""
    for name, fields in header.structs.items():
        # Only a struct that starts with its size can grow.
        if fields[0].name != "struct_size":
            yield f'printf("size {name} %zu\\n", sizeof({name}));'
        for field in fields:
            path = f"{name}.{field.name} {spell(field)}"
            yield f'printf("field {path} at %zu\\n", offsetof({name}, {field.name}));'
        # An older program's padding would be a newer field's garbage.
        sizes = " + ".join(f"sizeof((({name}*)0)->{field.name})" for field in fields)
        yield f'printf("padding {name} %zu\\n", sizeof({name}) - ({sizes}));'
    for enum in header.enums.values():
        for constant in enum.values:
            yield f'printf("constant {constant} {enum.name} %d\\n", {constant});'


def describe(include: Path, library: Path) -> list[str]:
    header = Header(include / "mla")
    lines = [f"#include <{path}>" for path in ["stddef.h", "stdio.h", *include.glob("mla/*.h")]]
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "abi.c"), Path(folder, "abi")
        source.write_text("\n".join([*lines, "int main(void) {", *statements(header), "}\n"]))
        output_of(os.environ.get("CC", "cc"), "-I", include, source, "-o", program)
        facts = output_of(program)
    exported = output_of("nm", "-D", "--defined-only", "-j", library)
    for function in header.functions:
        if function.result.name in exported:
            parameters = ", ".join(map(spell, function.parameters))
            facts.append(f"function {function.result.name}({parameters}) {spell(function.result)}")
    for name, callback in header.callbacks.items():
        parameters = ", ".join(map(spell, callback.parameters))
        facts.append(f"callback {name}({parameters}) {spell(callback.result)}")
    names = [line.split()[1] for line in output_of("objdump", "-p", library) if "SONAME" in line]
    return [*facts, *(f"soname {name}" for name in names)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path)
    parser.add_argument("--include", type=Path, default=HERE / "../../include")
    parser.add_argument("--add", action="store_true")
    arguments = parser.parse_args()
    baseline = HERE / "baseline.txt"
    promised = baseline.read_text().splitlines()
    facts = describe(arguments.include.resolve(), arguments.library)
    if broken := [line for line in promised if line not in facts]:
        sys.exit("\n  ".join(["this breaks programs that rely on:", *broken]))
    added = [line for line in facts if line not in promised]
    if added and not arguments.add:
        sys.exit("\n  ".join(["run tests/abi/check.py --add to promise these too:", *added]))
    if added:
        baseline.write_text("\n".join([*promised, *added, ""]))


if __name__ == "__main__":
    main()
