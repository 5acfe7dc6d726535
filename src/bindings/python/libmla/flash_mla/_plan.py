"""The plan that the layers of a step share."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..tensors import HALVES, current_stream, empty_plan
from ..tensors._attention import decode_operator
from ..tensors._call import is_capturing
from ..tensors._description import Inputs

Shapes = tuple[torch.Size, torch.Size | None]  # of the queries and the lists
Queue = tuple[torch.device, int]  # whose calls run in order: a GPU's stream, or a CPU thread

_planning = threading.Lock()


@dataclass
class _Plan:
    tensor: Tensor
    shapes: Shapes | None = None  # what it was written for
    is_captured: bool = False  # whether a graph writes it, so that it may not yet be written


@dataclass
class FlashMLASchedMeta:
    """A step's plan. The first call that is given it makes it, and the other layers reuse it.

    One made for other lengths costs speed, never correctness. Streams and threads may share it.
    Tensors that a caller puts in it are FlashMLA's schedule, and go unused.
    """

    @dataclass
    class Config:
        """The call that the plan was made for."""

        b: int
        s_q: int
        h_q: int
        page_block_size: int
        h_k: int
        causal: bool
        is_fp8_kvcache: bool
        topk: int | None
        extra_page_block_size: int | None
        extra_topk: int | None
        enable_batch_invariant: bool = False

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None

    # Another queue could read a plan before its maker has written it, or while that rewrites it for
    # other shapes. So each queue makes a plan of its own, and none has to wait.
    _plans: dict[Queue, _Plan] = field(default_factory=dict, init=False, repr=False, compare=False)

    def _find(self, queue: Queue, shapes: Shapes) -> _Plan | None:
        """A written plan that a call on this queue can read."""
        if not self.have_initialized:
            for plan in self._plans.values():
                plan.shapes = None
        own = self._plans.get(queue)
        if own is not None and own.shapes == shapes:
            return own
        # A capture has a stream of its own, and starts after its warm-up has finished.
        if is_capturing(queue[0]):
            for (device, _), plan in self._plans.items():
                if device == queue[0] and plan.shapes == shapes and not plan.is_captured:
                    return plan
        return None


def _config(inputs: Inputs) -> FlashMLASchedMeta.Config:
    def size(name: str, axis: int) -> int | None:
        return inputs[name].shape[axis] if name in inputs else None

    cache, (batch, q_len, heads, _) = inputs["cache"], inputs["q"].shape
    return FlashMLASchedMeta.Config(
        b=batch,
        s_q=q_len,
        h_q=heads,
        page_block_size=cache.shape[1],
        h_k=cache.shape[2] if cache.ndim == 4 else 1,
        causal=inputs["causal"],
        is_fp8_kvcache=cache.dtype not in HALVES,
        topk=size("indices", 2),
        extra_page_block_size=size("second_cache", 1),
        extra_topk=size("second_indices", 2),
        enable_batch_invariant="batch_invariant" in inputs,
    )


def decode_with_plan(meta: FlashMLASchedMeta, q: Tensor, inputs: Inputs) -> Inputs:
    """An eager decode call, which first writes the plan unless its queue has a written one."""
    device = q.device
    stream = current_stream(device)
    queue = (device, threading.get_ident() if q.is_cpu else stream)
    shapes = (q.shape, getattr(inputs.get("indices"), "shape", None))
    plan = meta._plans.get(queue)
    if plan is None or plan.shapes != shapes or not meta.have_initialized:
        with _planning:
            plan = meta._find(queue, shapes)
            if plan is None:
                # Captured graphs may hold the address of a plan, so a new one goes in its place.
                plan = meta._plans.get(queue) or _Plan(empty_plan(device))
                inputs["new_plan"] = plan.tensor
                decode_operator.run(device, stream, inputs)
                plan.shapes, plan.is_captured = shapes, is_capturing(device)
                meta._plans[queue], meta.have_initialized, meta.config = plan, True, _config(inputs)
                return inputs
    inputs["plan"] = plan.tensor
    return decode_operator.run(device, stream, inputs)


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """An empty plan. The arguments of the older form are accepted, and not needed."""
    return FlashMLASchedMeta(), None


def sparse_decode_num_sm_parts(b: int, s_q: int, h_q: int) -> int:
    """The rows that a schedule tensor needs. libmla reads none, so one is enough."""
    return 1


def get_mla_decoding_metadata(
    seqlens_k: Tensor | None = None, *args: object, **kwargs: object
) -> tuple[Tensor, Tensor]:
    """Tensors of [1, 8] and [batch + 1], for an engine to copy into its graph's buffers.

    They hold no schedule, since libmla's does not fit them. A call that is given them plans for
    itself, so it is balanced for the lengths of each replay.
    """
    lengths = kwargs.get("cache_seqlens", seqlens_k)
    if not isinstance(lengths, Tensor):
        raise TypeError(f"seqlens_k is a {type(lengths).__name__}; it must be a tensor")
    zeros = lengths.new_zeros(8 + lengths.shape[0] + 1, dtype=torch.int32)
    return zeros[None, :8], zeros[8:]
