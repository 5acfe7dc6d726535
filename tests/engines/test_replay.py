"""Replays on a GPU, in a captured graph, the calls that the engines made on a CPU.

MLA_RECORDED_CALLS names the --basetemp of a run of the other tests here.
"""

import os
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
from libmla import tensors
from probes import moved

FOLDER = os.environ.get("MLA_RECORDED_CALLS")
FILES = sorted(Path(FOLDER).rglob("*.call")) if FOLDER else []

# Each back end is within 4e-3 of float64.
LIMIT = 8e-3


def prepare(inputs, device):
    inputs = {name: moved(x, device) for name, x in inputs.items()}
    if [inputs.pop(name) for name in ("plan", "new_plan") if name in inputs]:
        inputs["new_plan"] = tensors.empty_plan(torch.device(device))
    return inputs


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("file", FILES, ids=lambda file: f"{file.parent.name}/{file.stem}")
def test_the_gpu_gives_what_the_cpu_gave(file):
    name, inputs = torch.load(file)
    on_cpu, on_gpu = prepare(inputs, "cpu"), prepare(inputs, "cuda:0")
    operator = getattr(torch.ops.libmla, name)
    operator(**on_cpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        operator(**on_gpu)
    result = "out" if "out" in inputs else "cache"
    if result == "out":
        on_gpu["out"].view(torch.uint8).zero_()
    graph.replay()

    found, wanted = on_gpu[result].cpu(), on_cpu[result]
    if name == "select":
        for ours, theirs in zip(found.flatten(0, -2), wanted.flatten(0, -2), strict=True):
            assert torch.isin(ours, theirs).float().mean() >= 0.99
    elif name == "prepare":
        # The back ends sum a norm in different orders, which can move a value across a tie.
        assert (found.view(torch.uint8) == wanted.view(torch.uint8)).float().mean() >= 0.999
    elif name.startswith("cache_"):
        assert torch.equal(found.view(torch.uint8), wanted.view(torch.uint8))
    else:
        assert (found.double() - wanted.double()).norm() <= LIMIT * wanted.double().norm()
