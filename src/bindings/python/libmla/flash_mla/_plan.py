"""The plan that the layers of a step share."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass
class FlashMLASchedMeta:
    """A step's plan. The first call that is given it makes it, and the other layers reuse it.

    One made for other lengths costs speed, never correctness. It serves one stream at a time.
    """

    have_initialized: bool = False
    config: tuple[object, ...] | None = None  # the shapes that it was made for
    tile_scheduler_metadata: Tensor | None = None
    num_splits: None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """An empty plan. The arguments of the older form are accepted, and not needed."""
    return FlashMLASchedMeta(), None
