"""The attention back end, and the indexer of a sparse model."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from libmla import tensors
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import (
    AttnForwardMethod,
)
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from . import NAME

# Expanding a key for every head costs about as much as attending this many queries to its latent
# row, beyond attending them to the expanded one.
_QUERIES_WORTH_EXPANDING = 170


def _choose_form(attention: Any, batch: Any) -> Any:
    """Whether a layer gives the back end expanded keys (MHA), or has it read the cache (MLA)."""
    if attention.use_dsa or not batch.forward_mode.is_extend_without_speculative():
        return AttnForwardMethod.MLA
    if not any(batch.extend_prefix_lens_cpu):
        return AttnForwardMethod.MHA
    is_long = sum(batch.extend_seq_lens_cpu) >= _QUERIES_WORTH_EXPANDING * batch.batch_size
    fits = batch.seq_lens_sum <= batch.get_max_chunk_capacity()
    return AttnForwardMethod.MHA_ONE_SHOT if is_long and fits else AttnForwardMethod.MLA


AttentionBackendRegistry.register(NAME, _choose_form)


@dataclass
class Step:
    """What the layers of a forward pass share."""

    page_table: Tensor
    kv_lens: Tensor
    q_offsets: Tensor | None = None  # None in decode
    is_planned: bool = False

    def requests(self) -> dict[str, Any]:
        return {"page_table": self.page_table, "kv_lens": self.kv_lens, "q_offsets": self.q_offsets}


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def _run_indexer(indexer: Any, **inputs: Any) -> Tensor:
    backend: Backend = get_attn_backend().resolve(inputs["forward_batch"].forward_mode)
    return backend.select(indexer, **inputs)


class Backend(AttentionBackend):
    forward_metadata: Step

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool = runner.req_to_token_pool
        self._slots = runner.req_to_token_pool.req_to_token
        self._page_size = runner.page_size
        self._is_invariant = get_exec().deterministic.enable_deterministic_inference
        self._plan = tensors.empty_plan(self._slots.device)
        for module in runner.model.modules():
            if isinstance(module, Indexer):
                module.forward = partial(_run_indexer, module)

    def _page_table(self, requests: Tensor, keys: int) -> Tensor:
        first_slots: Tensor = self._slots[requests, : max(keys, 1) : self._page_size]
        return first_slots if self._page_size == 1 else first_slots // self._page_size

    def init_forward_metadata(self, batch: Any) -> None:
        longest = max(batch.seq_lens_cpu.tolist(), default=0)
        step = Step(self._page_table(batch.req_pool_indices, longest), batch.seq_lens.int())
        if batch.forward_mode.is_extend():
            step.q_offsets = _offsets(batch.extend_seq_lens)
        self.forward_metadata = step

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        pages = -(-self._slots.shape[1] // self._page_size)
        self._captured = Step(self._slots.new_zeros(max_bs, pages), self._slots.new_zeros(max_bs))

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, batch: Any, in_capture: bool = False) -> None:
        """Copies a decode step into the tensors that the captured graphs read."""
        size, lengths = batch.batch_size, batch.seq_lens_cpu
        longest = self._slots.shape[1] if lengths is None else int(lengths[:size].max())
        table = self._page_table(batch.req_pool_indices[:size], longest)
        step = Step(self._captured.page_table[:size], self._captured.kv_lens[:size])
        step.page_table[:, : table.shape[1]] = table
        step.kv_lens.copy_(batch.seq_lens[:size])
        self.forward_metadata = step

    def init_forward_metadata_in_graph(self, batch: Any) -> None:
        """A graph must write the plan itself, though its warm-up has written one."""
        self.forward_metadata.is_planned = False

    def select(
        self,
        indexer: Any,
        x: Any,
        q_lora: Tensor,
        positions: Tensor,
        forward_batch: Any,
        layer_id: int,
        **_: Any,
    ) -> Tensor:
        """Stores a step's index keys, and lists the slots that each token attends to."""
        q, k, weights = indexer._get_q_k_bf16(q_lora, x, positions, False, forward_batch)
        if weights is None:
            weights = indexer._project_head_gates(x)
        pages = self.token_to_kv_pool.get_index_k_with_scale_buffer(layer_id)
        cache = pages.view(len(pages), self._page_size, -1)
        lists = q.new_full((len(q), indexer.index_topk), -1, dtype=torch.int32)
        # The ranks of data-parallel attention pad their tokens to the same number.
        step = self.forward_metadata
        own = slice(len(step.kv_lens) if step.q_offsets is None else len(q))
        if len(step.kv_lens) > 0:
            slots = forward_batch.out_cache_loc[own]
            tensors.cache_append(cache, k[: len(slots)], slots)
            # The model's factors for the weights are positive, so the lists do not depend on them.
            inputs = (q[own].bfloat16(), weights[own].float(), cache, indexer.index_topk)
            tensors.select(*inputs, out=lists[own], causal=True, **step.requests())
        return lists  # type: ignore[no-any-return]

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor,
        layer: Any,
        batch: Any,
        save_kv_cache: bool = True,
        topk_indices: Tensor | None = None,
    ) -> Tensor:
        step = self.forward_metadata
        q = q.view(-1, layer.tp_q_head_num, layer.qk_head_dim)
        options: dict[str, Any] = {
            "softmax_scale": layer.scaling,
            "batch_invariant": self._is_invariant,
        }
        rows = self.token_to_kv_pool.get_key_buffer(layer.layer_id)
        if layer.v_head_dim != self.token_to_kv_pool.kv_lora_rank:
            # The layer has stored the latent rows, and expanded them.
            options.update(k=k, v=v, q_offsets=step.q_offsets, kv_offsets=_offsets(step.kv_lens))
            return tensors.prefill(q, causal=True, **options)[0].flatten(1)

        cache = rows.view(-1, self._page_size, rows.shape[-1])
        if save_kv_cache and k is not None:
            tensors.cache_append(cache, k, batch.out_cache_loc)
        if topk_indices is None:
            options.update(step.requests(), causal=True)
        else:
            options.update(indices=topk_indices, q_offsets=step.q_offsets)
        if step.q_offsets is not None:
            return tensors.prefill(q, cache, d_v=layer.v_head_dim, **options)[0].flatten(1)
        options["plan" if step.is_planned else "new_plan"], step.is_planned = self._plan, True
        return tensors.decode(q, cache, d_v=layer.v_head_dim, **options)[0].flatten(1)

    forward_decode = forward_extend
