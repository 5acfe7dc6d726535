#!/usr/bin/env python3
"""Times attention through libmla's ggml back end beside llama.cpp's own two paths.

The graphs are those that llama.cpp builds for a layer, and go through ggml's scheduler. It needs NumPy.
"""

import argparse
import ctypes as ct
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

TYPES = {"f32": 0, "f16": 1, "q8_0": 8, "bf16": 30}


class InitParams(ct.Structure):
    _fields_ = (("size", ct.c_size_t), ("buffer", ct.c_void_p), ("no_alloc", ct.c_bool))


class Ggml:
    """Calls ggml's functions, less their prefix. Integers, pointers and results pass as 64 bits."""

    def __init__(self, folder: Path, back_end: Path) -> None:
        self.library = ct.CDLL(str(folder / "libggml.so"), ct.RTLD_GLOBAL)
        self.backend_load_all_from_path(bytes(folder))
        if not self.backend_load(bytes(back_end)):
            raise RuntimeError(f"ggml did not load {back_end}")

    def __getattr__(self, name: str) -> Callable[..., int]:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = ct.c_int64

        def passed(value: Any) -> Any:
            if isinstance(value, float):
                return ct.c_float(value)
            return ct.c_int64(value) if isinstance(value, int) else value

        return lambda *values: int(function(*map(passed, values)))

    def open(self, name: str, threads: int) -> int:
        device = self.backend_dev_by_name(name.encode())
        backend = self.backend_dev_init(device, 0)
        registry = self.backend_dev_backend_reg(device)
        setter = self.backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads")
        ct.CFUNCTYPE(None, ct.c_void_p, ct.c_int)(setter)(backend, threads)
        return backend


@dataclass(frozen=True)
class Shape:
    tokens: int
    heads: int
    keys: int
    cache: str = "f16"
    d_qk: int = 576
    d_v: int = 512
    kv_heads: int = 0  # 0 for a latent cache, whose values are the first columns of its keys
    topk: int = 0  # if given, each token sees about this many random keys of those before it


class Layer:
    """A layer's tensors, with random values and a causal mask."""

    def __init__(self, ggml: Ggml, shape: Shape, threads: int) -> None:
        self.ggml, self.shape = ggml, shape
        self.backends = [ggml.open("MLA", threads), ggml.open("CPU", threads)]
        self.schedulers: list[int] = []
        self.context = ggml.init(InitParams(1 << 22, None, True))
        tokens, keys, kv_heads = shape.tokens, shape.keys, max(shape.kv_heads, 1)
        self.q = self._new("f32", shape.d_qk, shape.heads, tokens)
        self.k = self._new(shape.cache, shape.d_qk, kv_heads, keys)
        self.v = self._new(shape.cache, shape.d_v, kv_heads, keys)
        self.masks = {kind: self._new(kind, keys, tokens, 1) for kind in ("f16", "f32")}
        self.buffer = ggml.backend_alloc_ctx_tensors(self.context, self.backends[1])
        random = np.random.default_rng(1)
        self.write(
            self.q, "f32", 2 * random.standard_normal((tokens, shape.heads, shape.d_qk), "f")
        )
        self.write(self.k, shape.cache, random.standard_normal((keys, kv_heads, shape.d_qk), "f"))
        self.write(self.v, shape.cache, random.standard_normal((keys, kv_heads, shape.d_v), "f"))
        seen = np.tri(tokens, keys, keys - tokens, bool)
        if shape.topk:
            seen &= random.random(seen.shape, "f") < shape.topk / keys
        for kind, mask in self.masks.items():
            self.write(mask, kind, np.where(seen, 0, -np.inf))

    def close(self) -> None:
        for scheduler in self.schedulers:
            self.ggml.backend_sched_free(scheduler)
        self.ggml.backend_buffer_free(self.buffer)
        self.ggml.free(self.context)
        for backend in self.backends:
            self.ggml.backend_free(backend)

    def write(self, tensor: int, kind: str, values: NDArray[Any]) -> None:
        floats = np.ascontiguousarray(values, np.float32)
        rows, data = floats.size // floats.shape[-1], self.ggml.get_data(tensor)
        self.ggml.quantize_chunk(
            TYPES[kind], floats.ctypes.data, data, 0, rows, floats.shape[-1], 0
        )

    def flash(self) -> int:
        q, k, v = self._operands()
        scale = self.shape.d_qk**-0.5
        out = self.ggml.flash_attn_ext(self.context, q, k, v, self.masks["f16"], scale, 0.0, 0.0)
        if self.shape.topk:
            self.ggml.flash_attn_ext_set_n_kv_max(out, 2 * self.shape.topk)
        return out

    def plain(self) -> int:
        """Two matrix products and a softmax. A latent V has to be transposed first."""
        ggml, context = self.ggml, self.context
        q, k, v = self._operands()
        scores = ggml.mul_mat(context, k, q)
        weights = ggml.soft_max_ext(context, scores, self.masks["f32"], self.shape.d_qk**-0.5, 0.0)
        out = ggml.mul_mat(context, ggml.cont(context, ggml.transpose(context, v)), weights)
        return ggml.cont(context, ggml.permute(context, out, 0, 2, 1, 3))

    def runner(self, out: int, with_libmla: bool) -> Callable[[], NDArray[np.float32]] | None:
        """Returns a function that computes `out`, or None if libmla is wanted and declines it."""
        ggml, backends = self.ggml, self.backends[0 if with_libmla else 1 :]
        graph = ggml.new_graph(self.context)
        ggml.build_forward_expand(graph, out)
        handles = (ct.c_int64 * len(backends))(*backends)
        scheduler = ggml.backend_sched_new(handles, 0, len(backends), 2048, 0, 1)
        self.schedulers.append(scheduler)
        ggml.backend_sched_alloc_graph(scheduler, graph)
        if ggml.backend_sched_get_tensor_backend(scheduler, out) != backends[0]:
            return None
        floats = ct.cast(ggml.get_data(out), ct.POINTER(ct.c_float))
        result = np.ctypeslib.as_array(
            floats, (self.shape.tokens, self.shape.heads, self.shape.d_v)
        )

        def run() -> NDArray[np.float32]:
            if ct.c_int(ggml.backend_sched_graph_compute(scheduler, graph)).value != 0:
                raise RuntimeError("ggml could not compute the graph")
            return result

        return run

    def _new(self, kind: str, *sizes: int) -> int:
        return self.ggml.new_tensor_3d(self.context, TYPES[kind], *sizes)

    def _operands(self) -> Iterator[int]:
        ggml, shape, v = self.ggml, self.shape, self.v
        if shape.kv_heads == 0:
            row = ggml.row_size(TYPES[shape.cache], shape.d_qk)
            v = ggml.view_3d(self.context, self.k, shape.d_v, 1, shape.keys, row, row, 0)
        return (ggml.permute(self.context, each, 0, 2, 1, 3) for each in (self.q, self.k, v))


def measure(ggml: Ggml, shape: Shape, threads: int, seconds: float) -> str:
    """The paths take turns, and each figure is a median."""
    layer = Layer(ggml, shape, threads)
    runs = {
        "libmla": layer.runner(layer.flash(), True),
        "flash": layer.runner(layer.flash(), False),
    }
    # llama.cpp has no plain path for a quantized V.
    if shape.cache != "q8_0":
        runs["plain"] = layer.runner(layer.plain(), False)
    times: dict[str, list[float]] = {name: [] for name, run in runs.items() if run}
    results: dict[str, NDArray[np.float32]] = {}
    deadline = time.perf_counter() + seconds
    while not results or time.perf_counter() < deadline:
        for name, run in runs.items():
            if run:
                start = time.perf_counter()
                results[name] = run()
                times[name].append(1e3 * (time.perf_counter() - start))
    medians = {name: statistics.median(each) for name, each in times.items()}
    cells = [
        f"{medians[name]:,.3f}" if name in medians else "" for name in ("libmla", "flash", "plain")
    ]
    if ours := medians.pop("libmla", None):
        error = np.linalg.norm(results["libmla"] - results["flash"]) / np.linalg.norm(
            results["flash"]
        )
        cells += [f"{min(medians.values()) / ours:.2f}x", f"{error:.0e}"]
    layer.close()
    return " | ".join(
        ["", shape.cache, *map(str, (shape.tokens, shape.heads, shape.keys)), *cells, ""]
    ).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder that has libggml.so")
    parser.add_argument("back_end", type=Path, help="libggml-mla.so")
    parser.add_argument("--cache", nargs="+", choices=["f16", "bf16", "q8_0"], default=["f16"])
    for name, default in {"tokens": [1, 512], "heads": [16, 128], "keys": [8192, 32768]}.items():
        parser.add_argument(f"--{name}", nargs="+", type=int, default=default)
    parser.add_argument("--widths", nargs=2, type=int, default=[576, 512])
    parser.add_argument("--kv-heads", type=int, default=0, help="gives V a cache of its own")
    parser.add_argument("--topk", type=int, default=0, help="hides all but so many random keys")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=3, help="the least time for a row")
    given = parser.parse_args()
    ggml = Ggml(given.llama_cpp, given.back_end)
    print(
        "| cache | tokens | heads | keys | libmla (ms) | flash (ms) | plain (ms) | speed | difference |"
    )
    for cache, tokens, heads, keys in itertools.product(
        given.cache, given.tokens, given.heads, given.keys
    ):
        d_qk, d_v = given.widths
        shape = Shape(tokens, heads, keys, cache, d_qk, d_v, given.kv_heads, given.topk)
        print(measure(ggml, shape, given.threads, given.seconds), flush=True)


if __name__ == "__main__":
    main()
