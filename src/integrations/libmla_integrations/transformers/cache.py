"""A paged cache of latent rows."""

from __future__ import annotations

from typing import Any

import torch
from libmla import tensors
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCompressedLayer, DynamicLayer

NAME = "libmla"
PAGE_SIZE = 64


class PagedLayer(DynamicLayer):
    """One layer's pages. Beams of the same request share the pages that they have filled alike."""

    pages: Tensor  # [pages, PAGE_SIZE, latent + RoPE values]
    page_table: Tensor  # [batch, pages of a request]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._length = 0
        self._may_share = False

    def lazy_initialization(self, latent: Tensor, rope: Tensor) -> None:
        self.device = latent.device
        self.pages = latent.new_empty(0, PAGE_SIZE, latent.shape[-1] + rope.shape[-1])
        self.page_table = latent.new_empty(len(latent), 0, dtype=torch.int32)
        self.is_initialized = True

    def update(self, latent: Tensor, rope: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Appends [batch, 1, tokens, width]. The results only stand for the keys in the pages."""
        if self._length == 0:
            self.lazy_initialization(latent, rope)
        first, self._length = self._length, self._length + latent.shape[2]
        if self._may_share and first % PAGE_SIZE != 0:
            own = self._free_pages(1)[:, 0]
            self.pages[own] = self.pages[self.page_table[:, -1]]
            self.page_table[:, -1] = own
        if missing := -(-self._length // PAGE_SIZE) - self.page_table.shape[1]:
            self.page_table = torch.cat([self.page_table, self._free_pages(missing)], 1)
        positions = torch.arange(first, self._length, device=self.device)
        slots = self.page_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        rows, rope_rows = latent.flatten(0, 2), rope.flatten(0, 2)
        tensors.cache_append(self.pages, rows, slots.flatten(), keys_rope=rope_rows)
        if first > 0:
            latent, rope = (x[:, :, :1].expand(-1, -1, self._length, -1) for x in (latent, rope))
        latent.paged_layer = self  # type: ignore[attr-defined]
        return latent, rope

    def _free_pages(self, count: int) -> Tensor:
        """This many for each request. The pool grows by half when it has too few."""
        batch = len(self.page_table)
        is_free = torch.ones(len(self.pages), dtype=torch.bool, device=self.device)
        is_free[self.page_table] = False
        if (missing := batch * count - int(is_free.sum())) > 0:
            added = max(missing, len(self.pages) // 2)
            self.pages = torch.cat([self.pages, self.pages.new_empty(added, *self.pages.shape[1:])])
            is_free = torch.cat([is_free, is_free.new_ones(added)])
        return is_free.nonzero()[: batch * count].view(batch, count).int()

    def get_seq_length(self) -> int:
        return self._length

    def reset(self) -> None:
        self._length, self._may_share, self.is_initialized = 0, False, False

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}; it must be 0 or negative")
        if self._length > 0:
            self._length = max(self._length + tokens_to_remove, 0)
            self.page_table = self.page_table[:, : -(-self._length // PAGE_SIZE)]

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._length > 0:
            self.page_table, self._may_share = self.page_table[indices.to(self.device)], True

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._length > 0:
            self.page_table, self._may_share = self.page_table.repeat_interleave(repeats, 0), True


class IndexedPagedLayer(DynamicCompressedLayer, PagedLayer):
    """Also holds the keys of the model's own indexer."""


class LatentCache(Cache):
    """The cache to give `generate` or `forward`. A step adds its rows, and copies no earlier ones."""

    def __init__(self, config: Any) -> None:
        if config._attn_implementation != NAME:
            raise ValueError(f"LatentCache needs a model with attn_implementation={NAME!r}")
        layer = IndexedPagedLayer if hasattr(config, "index_topk") else PagedLayer
        super().__init__(layers=[layer() for _ in range(config.num_hidden_layers)])
