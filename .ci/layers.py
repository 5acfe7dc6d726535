#!/usr/bin/env python3
"""Checks that every include in src/ and kernels/ goes down the layers of docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the bottom up. A folder may include its own files and those of lower layers, but not those
# of another folder in its layer.
LAYERS = [
    ["src/runtime"],
    ["kernels/common"],
    ["kernels/gpu"],
    ["kernels/ops"],
    ["kernels/hip", "kernels/hopper", "kernels/cpu"],
    ["src/core"],
    ["src/api"],
]

# These use the library through its public headers alone, and may include the folders listed.
CLIENTS = {
    "src/reference": [],
    "src/harness": ["src/reference"],
    "src/cli": ["src/harness", "src/reference"],
    "src/bindings": [],
    "src/integrations": [],
}

# Graphs and green contexts take the GPU runtime, whose two spellings this header hides.
EXCEPTIONS = {
    (f"src/harness/{name}.cpp", "src/runtime/gpu_api.hpp") for name in ("replay", "green_context")
}

INCLUDE = re.compile(r'^#include "((?:src|kernels)/[^"]+)"', re.MULTILINE)
SUFFIXES = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh", ".hip"}


def folder_of(path: str) -> str:
    return "/".join(path.split("/")[:2])


def allowed_folders(folder: str) -> list[str]:
    for height, layer in enumerate(LAYERS):
        if folder in layer:
            return [folder, *(lower for below in LAYERS[:height] for lower in below)]
    return [folder, *CLIENTS.get(folder, [])]


def violations(root: Path) -> Iterator[str]:
    for file in sorted([*root.glob("src/**/*"), *root.glob("kernels/**/*")]):
        if file.suffix not in SUFFIXES:
            continue
        name = file.relative_to(root).as_posix()
        allowed = allowed_folders(folder_of(name))
        for included in INCLUDE.findall(file.read_text()):
            if folder_of(included) not in allowed and (name, included) not in EXCEPTIONS:
                yield f"{name} includes {included}, which is not in a layer below it"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1] if len(sys.argv) > 1 else "."))) or None)
