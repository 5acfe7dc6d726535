#!/usr/bin/env python3
"""Reports on the AMD machine code of a HIP build, since no AMD GPU runs in CI.

Fails if a kernel uses scratch memory, or an attention kernel's main loop has no MFMA.
docs/building.md explains the columns.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

SIMDS = 4
WAVE_LANES = 64
SIMD_REGISTERS = 512  # of each lane, dealt out in eights
MOST_WAVES = 8
ISSUE_CYCLES = 4


@dataclass(frozen=True)
class Target:
    lds_bytes: int
    mfma_cycles: int  # of a 16x16x16


TARGETS = {
    "gfx90a": Target(64 * 1024, 32),
    "gfx942": Target(64 * 1024, 16),
    "gfx950": Target(160 * 1024, 16),
}

# By prefix; the first that matches counts.
KINDS = {
    "v_mfma": "mfma",
    "v_": "valu",
    "ds_": "lds",
    "global_": "memory",
    "flat_": "memory",
    "buffer_": "memory",
    "": "scalar",
}
KIND_NAMES = list(dict.fromkeys(KINDS.values()))

INSTRUCTION = re.compile(r"\s+(\w+).*// ([0-9A-F]+):(?:.*<\S+\+0x([0-9a-f]+)>)?")


@dataclass(frozen=True)
class Instruction:
    kind: str
    successors: list[int]  # by index in the kernel


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def parse_code(text: str) -> list[Instruction]:
    """Takes one kernel as llvm-objdump prints it."""
    lines = [found for line in text.splitlines() if (found := INSTRUCTION.match(line))]
    start = int(lines[0][2], 16)
    index_at = {int(line[2], 16) - start: index for index, line in enumerate(lines)}
    code = []
    for index, line in enumerate(lines):
        name = line[1]
        successors = [index_at[int(line[3], 16)]] if "branch" in name else []
        if name not in ("s_branch", "s_endpgm", "s_setpc_b64") and index + 1 < len(lines):
            successors.append(index + 1)
        kind = next(kind for prefix, kind in KINDS.items() if name.startswith(prefix))
        code.append(Instruction(kind, successors))
    return code


def forward_order(code: list[Instruction]) -> list[int]:
    """The reachable instructions, in an order in which only a loop's last step goes back."""
    finished = []
    seen = {0}
    stack = [(0, iter(code[0].successors))]
    while stack:
        index, rest = stack[-1]
        successor = next((other for other in rest if other not in seen), None)
        if successor is None:
            finished.append(index)
            stack.pop()
        else:
            seen.add(successor)
            stack.append((successor, iter(code[successor].successors)))
    return finished[::-1]


def merit(mix: Counter[str]) -> tuple[int, int]:
    return mix["mfma"], -mix.total()


def main_loop(code: list[Instruction]) -> Counter[str]:
    """The instructions of the shortest way round a loop, among those with the most MFMAs."""
    order = forward_order(code)
    place = {index: at for at, index in enumerate(order)}
    latches = [(i, head) for i in order for head in code[i].successors if place[head] <= place[i]]
    rounds: list[Counter[str]] = []
    for latch, head in latches:
        before: dict[int, Counter[str]] = {head: Counter()}
        for index in order[place[head] : place[latch] + 1]:
            if index not in before:
                continue
            mix = before[index].copy()
            mix[code[index].kind] += 1
            if index == latch:
                rounds.append(mix)
            for other in code[index].successors:
                before[other] = max(mix, before.get(other, mix), key=merit)
    return max((mix for mix in rounds if mix["mfma"] > 0), key=merit, default=Counter())


def read_resources(code_object: Path) -> dict[str, dict[str, int]]:
    """By kernel, the numbers in its metadata."""
    kernels = {}
    for entry in run("llvm-readelf-22", "--notes", code_object).split("\n  - ")[1:]:
        if name := re.search(r"^    \.name: +(\S+)", entry, re.MULTILINE):
            fields = re.findall(r"^(?:    )?\.(\w+): +(\d+)$", entry, re.MULTILINE)
            kernels[name[1]] = {key: int(value) for key, value in fields}
    return kernels


def waves_per_cu(resources: dict[str, int], target: Target) -> int:
    waves = resources["max_flat_workgroup_size"] // WAVE_LANES
    registers = -(-max(resources["vgpr_count"], 1) // 8) * 8
    blocks = SIMDS * min(SIMD_REGISTERS // registers, MOST_WAVES) // waves
    return waves * min(blocks, target.lds_bytes // max(resources["group_segment_fixed_size"], 1))


def short_name(symbol: str) -> str:
    name = run("llvm-cxxfilt-22", "--no-params", symbol).strip()
    return re.sub(
        r"\(anonymous namespace\)::|\w+::|attention_kernel<|(?<=>)>$|Block(?=Sh)| ", "", name
    )


def print_row(name: str, cells: list[object]) -> None:
    print(f"{name:<44}" + "".join(f"{cell!s:>8}" for cell in cells))


def report(code_object: Path, target: Target) -> list[str]:
    """Prints a row for each kernel, and returns what is wrong with them."""
    faults = []
    for symbol, resources in read_resources(code_object).items():
        name = short_name(symbol)
        scratch = resources["private_segment_fixed_size"]
        lds = resources["group_segment_fixed_size"]
        cells: list[object] = [resources["vgpr_count"], resources["sgpr_count"], lds, scratch]
        cells.append(waves_per_cu(resources, target))
        if scratch > 0:
            faults.append(f"{name} uses scratch memory")
        if "attention_kernel" in symbol:
            text = run("llvm-objdump-22", f"--disassemble-symbols={symbol}", code_object)
            mix = main_loop(parse_code(text))
            matrix = mix["mfma"] * target.mfma_cycles
            cycles = matrix + (mix.total() - mix["mfma"]) * ISSUE_CYCLES
            cells += [*(mix[kind] for kind in KIND_NAMES), f"{matrix / max(cycles, 1):.0%}"]
            if matrix == 0:
                faults.append(f"{name} has no MFMA in a loop")
        print_row(name, cells)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of a HIP build")
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    arguments = parser.parse_args()
    faults = []
    with tempfile.TemporaryDirectory() as work:
        for built in arguments.build.glob("CMakeFiles/mla.dir/kernels/hip/*.hip.o"):
            run("llvm-objdump-22", "--offloading", shutil.copy(built, work))
        for name in arguments.targets:
            print()
            print_row(name, ["vgprs", "sgprs", "lds", "scratch", "waves", *KIND_NAMES, "share"])
            if not any(Path(work).glob(f"attention.*{name}")):
                faults.append(f"{arguments.build} has no attention kernels for {name}")
            for code_object in sorted(Path(work).glob(f"*{name}")):
                faults += [f"{name}: {fault}" for fault in report(code_object, TARGETS[name])]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
