#!/usr/bin/env python3
"""Times bf16 dense decode on the CPU, in libmla and in PyTorch, and prints a Markdown table.

Needs the Python package and PyTorch. Both use every core that the process may run on.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from libmla import flash_mla
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

D_QK = 576
D_V = 512
SCALE = D_QK**-0.5
PAGE = 64
ROTATED_BYTES = 400e6  # more than the processor's caches hold
CALLS_A_TURN = 5
WARM_SECONDS = 0.3  # by when the idle threads of the form before have stopped spinning
AGREEMENT = 0.02  # PyTorch's plain form rounds its scores to bf16

# Heads, and each request's keys, as in `mla bench`.
WORKLOADS = {
    "dense-chat": (16, [512 + 16 * (37 * request % 64) for request in range(16)]),
    "dense-single": (128, [8192]),
}


@dataclass(frozen=True)
class Inputs:
    """One batch, with the same keys in pages and in a contiguous array for each request."""

    q: Tensor
    keys: list[Tensor]
    cache: Tensor
    table: Tensor
    lengths: Tensor


Form = Callable[[Inputs], Tensor]


def make_inputs(heads: int, lengths: list[int]) -> Inputs:
    batch, width = len(lengths), -(-max(lengths) // PAGE)
    cache = torch.randn(batch * width, PAGE, 1, D_QK).bfloat16()
    table = torch.randperm(batch * width).view(batch, width)
    keys = [
        cache[pages].view(-1, D_QK)[:n].clone() for pages, n in zip(table, lengths, strict=True)
    ]
    q = torch.randn(batch, 1, heads, D_QK).bfloat16()
    return Inputs(q, keys, cache, table.int(), torch.tensor(lengths).int())


def by_libmla() -> Form:
    plan, _ = flash_mla.get_mla_metadata()

    def decode(x: Inputs) -> Tensor:
        out, _ = flash_mla.flash_mla_with_kvcache(x.q, x.cache, x.table, x.lengths, D_V, plan)
        return out[:, 0]

    return decode


def by_requests(attend: Callable[[Tensor, Tensor], Tensor]) -> Form:
    """A request's heads are its queries, so that PyTorch too reads each key once."""
    return lambda x: torch.stack([attend(q[0], k) for q, k in zip(x.q, x.keys, strict=True)])


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = scaled_dot_product_attention(q[None, None], k[None, None], v[None, None], scale=SCALE)
    return out[0, 0, :, :D_V]


PEERS = {
    "SDPA": by_requests(lambda q, k: sdpa(q, k, k[:, :D_V])),
    "SDPA, wide V": by_requests(lambda q, k: sdpa(q, k, k)),
    "matmul, softmax, matmul": by_requests(lambda q, k: (q @ k.T * SCALE).softmax(-1) @ k[:, :D_V]),
}


def measure(heads: int, lengths: list[int], turns: int) -> list[float]:
    """The median milliseconds of libmla, and then of each peer."""
    copies = int(ROTATED_BYTES / (sum(lengths) * D_QK * 2)) + 1
    inputs = [make_inputs(heads, lengths) for _ in range(copies)]
    forms = {"libmla": by_libmla(), **PEERS}
    ours = forms["libmla"](inputs[0]).float()
    for name, peer in PEERS.items():
        if not (peer(inputs[0]) - ours).norm() <= AGREEMENT * ours.norm():
            sys.exit(f"libmla and {name} give different results")

    rotation = itertools.cycle(inputs)
    times: dict[str, list[float]] = {name: [] for name in forms}
    for _ in range(turns):
        for name, form in forms.items():
            warm = time.perf_counter() + WARM_SECONDS
            while time.perf_counter() < warm:
                form(next(rotation))
            start = time.perf_counter()
            for _ in range(CALLS_A_TURN):
                form(next(rotation))
            times[name].append((time.perf_counter() - start) * 1e3 / CALLS_A_TURN)
    return [statistics.median(each) for each in times.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=15, help="how often each form is timed")
    turns: int = parser.parse_args().turns
    if turns < 1:
        parser.error("--turns must be at least 1")
    torch.manual_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads, times in ms\n")
    print("| workload | libmla |", " | ".join(PEERS), "| speed over the fastest |")
    print("| --- |" + " ---: |" * (len(PEERS) + 2))
    for name, (heads, lengths) in WORKLOADS.items():
        ours, *peers = measure(heads, lengths, turns)
        cells = " | ".join(f"{ms:.3g}" for ms in (ours, *peers))
        print(f"| {name} | {cells} | {min(peers) / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
