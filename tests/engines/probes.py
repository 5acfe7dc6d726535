"""What the tests put around libmla in an engine's process: recorders, and faults to plant."""

import json
import os
from pathlib import Path

import torch
from libmla import tensors
from libmla.tensors._operator import Operator


def record(position, chosen):
    """Writes a token's position, and the positions that it chose, to the job's folder."""
    with Path(os.environ["JOB_FOLDER"], f"lists-{os.getpid()}.jsonl").open("a") as file:
        print(json.dumps([position, chosen.tolist()]), file=file)


def recording(select):
    def run(q, weights, cache, topk, **options):
        lists, counts = select(q, weights, cache, topk, **options)
        # One rank's candidates are not a token's list.
        if "scores" in options:
            return lists, counts
        lengths, offsets = options["kv_lens"].tolist(), options["q_offsets"]
        rows = lists.flatten(0, -2)
        by_request = (
            rows.chunk(len(lengths)) if offsets is None else rows.tensor_split(offsets[1:].tolist())
        )
        for own, length, pages in zip(by_request, lengths, options["page_table"], strict=False):
            slots = (pages[:, None] * cache.shape[1] + torch.arange(cache.shape[1])).flatten()
            for position, chosen in enumerate(own, length - len(own)):
                if not options.get("by_position"):
                    chosen = torch.isin(slots[:length], chosen).nonzero()[:, 0]
                record(position, chosen)
        return lists, counts

    return run


def moved(x, device):
    """A copy of a call's input, with the same strides."""
    if isinstance(x, list):
        return [moved(each, device) for each in x]
    if not isinstance(x, torch.Tensor):
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)


def saving(run):
    """Saves the first call of each kind to the job's folder, for test_replay.py."""
    kinds = set()

    def save_and_run(operator, device, stream, inputs):
        is_few = "q" in inputs and inputs["q"].shape[:-2].numel() <= 16
        kind = (operator._name, is_few, *(name for name in inputs if "plan" not in name))
        if kind not in kinds:
            kinds.add(kind)
            saved = {name: moved(x, "cpu") for name, x in inputs.items()}
            operator._allocate(saved)
            name = f"{operator._name}-{os.getpid()}-{len(kinds)}.call"
            torch.save((operator._name, saved), Path(os.environ["JOB_FOLDER"], name))
        return run(operator, device, stream, inputs)

    return save_and_run


def install():
    Operator.run = saving(Operator.run)
    fault, decode, select = os.environ["PLANTED_FAULT"], tensors.decode, tensors.select
    if fault == "lengths":
        tensors.decode = lambda *a, kv_lens, **k: decode(*a, kv_lens=kv_lens - 1, **k)
    if fault == "lists":
        tensors.select = lambda q, weights, *a, **k: select(q, -weights, *a, **k)
    tensors.select = recording(tensors.select)
