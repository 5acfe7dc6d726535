"""The plan that the layers of a step share."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

Config = tuple[object, ...]  # the shapes that a plan was made for
Queue = tuple[torch.device, int]  # whose calls run in order: a GPU's stream, or a CPU thread

_planning = threading.Lock()


@dataclass
class FlashMLASchedMeta:
    """A step's plan. The first call that is given it makes it, and the other layers reuse it.

    One made for other lengths costs speed, never correctness. Streams and threads may share it.
    """

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: None = None

    # Another queue could read the tensor before its maker has written it, or while that rewrites it
    # for other shapes. So each other queue makes a plan of its own, and none has to wait.
    _maker: Queue | None = field(default=None, init=False, repr=False, compare=False)
    _is_captured: bool = field(default=False, init=False, repr=False, compare=False)
    _others: dict[Queue, FlashMLASchedMeta] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    def _plan_for(
        self, queue: Queue, config: Config, size: int, write: Callable[[Tensor], None]
    ) -> Tensor:
        """The plan for a call on a queue. Calls `write` with it first, if it is not yet made."""
        device = queue[0]
        plan = self.tile_scheduler_metadata
        is_made = self.have_initialized and plan is not None and plan.device == device
        if plan is not None and is_made and self.config == config and self._maker == queue:
            return plan
        is_capturing = device.type != "cpu" and torch.cuda.is_current_stream_capturing()
        if plan is not None and self.have_initialized and self._maker not in (None, queue):
            # A capture has a stream of its own, and starts after its warm-up has finished.
            if is_made and self.config == config and is_capturing and not self._is_captured:
                return plan
            own = self._others.setdefault(queue, FlashMLASchedMeta())
            return own._plan_for(queue, config, size, write)

        if not self.have_initialized:
            for other in self._others.values():
                other.have_initialized = False
        # Captured graphs may hold the address of a plan, so a new one goes in the same place.
        if plan is None or plan.device != device:
            plan = torch.empty(size, dtype=torch.uint8, device=device)
        write(plan)
        self.tile_scheduler_metadata, self.config, self.have_initialized = plan, config, True
        self._maker, self._is_captured = queue, is_capturing
        return plan


def plan_for(
    meta: FlashMLASchedMeta,
    device: torch.device,
    stream: int,
    config: Config,
    size: int,
    write: Callable[[Tensor], None],
) -> Tensor:
    """A plan of `size` bytes that a call on this stream, or this CPU thread, can use at once."""
    queue = (device, threading.get_ident() if device.type == "cpu" else stream)
    with _planning:
        return meta._plan_for(queue, config, size, write)


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """An empty plan. The arguments of the older form are accepted, and not needed."""
    return FlashMLASchedMeta(), None
