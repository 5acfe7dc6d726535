#!/usr/bin/env python3
"""Reports on the AMD machine code of a HIP build, since no AMD GPU runs in CI.

Fails if a kernel uses scratch memory, or an attention kernel's main loop lacks its target's
matrix instruction, or if one of the widest forms falls below its least share.
docs/targets.md explains the columns.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

SIMDS = 4


@dataclass(frozen=True)
class Target:
    """A CU, or on RDNA a pair of them."""

    matrix: tuple[str, ...]  # the prefixes of the instructions that multiply matrices
    matrix_cycles: int
    lds_kib: int = 64
    lanes: int = 64
    registers: int = 512  # of each lane of a SIMD
    granule: int = 8  # in which those are dealt out
    most_waves: int = 8
    gated_depth: int = 0  # of the matrix instruction, on a target whose shares are gated

    @property
    def issue_cycles(self) -> int:
        return 4 if self.lanes == 64 else 1


RDNA3 = Target(("v_wmma",), 32, lds_kib=128, lanes=32, registers=1536, granule=24, most_waves=16)
TARGETS = {
    "gfx90a": Target(("v_mfma",), 32),
    "gfx942": Target(("v_mfma",), 16, gated_depth=16),
    "gfx950": Target(("v_mfma_f32_16x16x32",), 16, lds_kib=160, gated_depth=32),
    "gfx1100": RDNA3,
    "gfx1201": replace(RDNA3, matrix_cycles=16),
    "gfx906": Target(("v_fma", "v_mac", "v_mad_f32"), 4, registers=256, granule=4, most_waves=10),
}

# In the order of hip::Keys.
KEYS = ["latent", "quantized", "e4m3", "fp8_656", "fp8_584", "expanded", "any 16-bit", "any"]
KEYS += ["masked latent", "masked expanded", "wide"]


@dataclass(frozen=True)
class Gate:
    rows: int
    columns: int  # of a key and its value together
    least_shares: dict[str, float]  # by target

    def products(self, target: Target) -> int:
        """The matrix instructions that each wave needs for a tile of 32 keys."""
        return self.rows * 32 * self.columns // (16 * 16 * target.gated_depth * SIMDS)


GATES = {
    "attention Bf16 latent 64": Gate(64, 576 + 512, {"gfx942": 0.6, "gfx950": 0.6}),
    "attention Bf16 e4m3 64": Gate(64, 576 + 512, {"gfx942": 0.55, "gfx950": 0.55}),
    "attention Bf16 fp8_656 64": Gate(64, 576 + 512, {"gfx942": 0.55, "gfx950": 0.55}),
    "attention Bf16 fp8_584 64": Gate(64, 512 + 512, {"gfx942": 0.55, "gfx950": 0.55}),
    "attention Bf16 expanded 128": Gate(128, 192 + 128, {"gfx942": 0.55, "gfx950": 0.45}),
}

# By prefix; the first that matches counts.
KINDS = {
    "v_": "valu",
    "ds_": "lds",
    "global_": "memory",
    "flat_": "memory",
    "buffer_": "memory",
    "": "scalar",
}
KIND_NAMES = ["matrix", *dict.fromkeys(KINDS.values())]

INSTRUCTION = re.compile(r"\s+(\w+).*// ([0-9A-F]+):(?:.*<\S+\+0x([0-9a-f]+)>)?")


@dataclass(frozen=True)
class Instruction:
    kind: str
    successors: list[int]  # by index in the kernel


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def parse_code(text: str, target: Target) -> list[Instruction]:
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
        code.append(Instruction("matrix" if name.startswith(target.matrix) else kind, successors))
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


def ways_round(code: list[Instruction]) -> list[Counter[str]]:
    """For each loop and each number of products, the instructions of the shortest way round."""
    order = forward_order(code)
    place = {index: at for at, index in enumerate(order)}
    latches = [(i, head) for i in order for head in code[i].successors if place[head] <= place[i]]
    ways: list[Counter[str]] = []
    for latch, head in latches:
        before: dict[int, dict[int, Counter[str]]] = {head: {0: Counter()}}
        for index in order[place[head] : place[latch] + 1]:
            for earlier in before.pop(index, {}).values():
                mix = earlier.copy()
                mix[code[index].kind] += 1
                if index == latch:
                    ways.append(mix)
                for other in code[index].successors:
                    known = before.setdefault(other, {})
                    known[mix["matrix"]] = min(
                        mix, known.get(mix["matrix"], mix), key=Counter.total
                    )
    return ways


def main_loop(code: list[Instruction], needed: int | None) -> Counter[str]:
    """The shortest way round a loop that has the needed products, or with None, the most."""
    ways = ways_round(code)
    needed = needed or max((mix["matrix"] for mix in ways), default=0)
    enough = (mix for mix in ways if mix["matrix"] >= max(needed, 1))
    return min(enough, key=Counter.total, default=Counter())


def read_resources(code_object: Path) -> dict[str, dict[str, int]]:
    """By kernel, the numbers in its metadata."""
    kernels = {}
    for entry in run("llvm-readelf-22", "--notes", code_object).split("\n  - ")[1:]:
        if name := re.search(r"^    \.name: +(\S+)", entry, re.MULTILINE):
            fields = re.findall(r"^(?:    )?\.(\w+): +(\d+)$", entry, re.MULTILINE)
            kernels[name[1]] = {key: int(value) for key, value in fields}
    return kernels


def waves_per_cu(resources: dict[str, int], target: Target) -> int:
    waves = resources["max_flat_workgroup_size"] // target.lanes
    registers = -(-max(resources["vgpr_count"], 1) // target.granule) * target.granule
    blocks = SIMDS * min(target.registers // registers, target.most_waves) // waves
    lds_bytes = max(resources["group_segment_fixed_size"], 1)
    return waves * min(blocks, target.lds_kib * 1024 // lds_bytes)


def matrix_share(mix: Counter[str], target: Target) -> float:
    matrix = mix["matrix"] * target.matrix_cycles
    return matrix / max(matrix + (mix.total() - mix["matrix"]) * target.issue_cycles, 1)


def short_name(symbol: str) -> str:
    name = run("llvm-cxxfilt-22", "--no-params", symbol)
    name = re.sub(r"\(mla::gpu::hip::Keys\)(\d+)", lambda keys: KEYS[int(keys[1])], name)
    name = re.sub(r"\(anonymous namespace\)::|\w+::|_kernel|[>,]", "", name)
    return name.replace("<", " ").strip()


def print_row(name: str, cells: list[object]) -> None:
    print(f"{name:<32}" + "".join(f"{cell!s:>8}" for cell in cells))


def report(code_object: Path, target_name: str) -> list[str]:
    """Prints a row for each kernel, and returns what is wrong with them."""
    target = TARGETS[target_name]
    faults = []
    for symbol, resources in read_resources(code_object).items():
        name = short_name(symbol)
        scratch = resources["private_segment_fixed_size"]
        lds = resources["group_segment_fixed_size"]
        is_attention = name.startswith("attention")
        if is_attention and lds == 0:
            continue  # a form that the target lacks
        cells: list[object] = [resources["vgpr_count"], resources["sgpr_count"], lds, scratch]
        cells.append(waves_per_cu(resources, target))
        if scratch > 0:
            faults.append(f"{name} uses scratch memory")
        if is_attention:
            text = run("llvm-objdump-22", f"--disassemble-symbols={symbol}", code_object)
            gate = GATES.get(name) if target.gated_depth else None
            mix = main_loop(parse_code(text, target), gate.products(target) if gate else None)
            share = matrix_share(mix, target)
            cells += [*(mix[kind] for kind in KIND_NAMES), f"{share:.1%}"]
            if share == 0:
                faults.append(f"{name} has no {target.matrix[0]} in a loop")
            elif gate and share < (least := gate.least_shares[target_name]):
                faults.append(f"{name} has a share of under {least:.0%}")
        print_row(name, cells)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of a HIP build")
    parser.add_argument("targets", nargs="+", choices=TARGETS)
    arguments = parser.parse_args()
    faults = []
    with tempfile.TemporaryDirectory() as work:
        for built in arguments.build.glob("CMakeFiles/mla_gpu.dir/kernels/**/*.hip.o"):
            run("llvm-objdump-22", "--offloading", shutil.copy(built, work))
        for name in arguments.targets:
            print()
            print_row(name, ["vgprs", "sgprs", "lds", "scratch", "waves", *KIND_NAMES, "share"])
            if not any(Path(work).glob(f"attention.*{name}")):
                faults.append(f"{arguments.build} has no attention kernels for {name}")
            for code_object in sorted(Path(work).glob(f"*{name}")):
                faults += [f"{name}: {fault}" for fault in report(code_object, name)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
