"""The sparse back end. Every token attends to the positions that the indexer listed for it."""

from __future__ import annotations

from typing import Any

from libmla import tensors
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from . import SPARSE
from .common import CommonBackend, CommonImpl, DecodeMetadata

# Decode splits a list over several blocks, which only a step of few tokens needs.
MOST_DECODE_TOKENS = 512


class Builder(AttentionMetadataBuilder):
    """Describes a step as one batch, in the scheduler's order. The indexer has one of these too."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._plan = tensors.empty_plan(device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        step = common_attn_metadata
        is_uniform = step.num_actual_tokens == step.num_reqs * step.max_query_len
        lengths = step.seq_lens[: step.num_reqs]
        is_sharded = self.vllm_config.parallel_config.decode_context_parallel_size > 1
        return MLACommonMetadata(
            num_reqs=step.num_reqs,
            max_query_len=step.max_query_len,
            max_seq_len=step.max_seq_len,
            num_actual_tokens=step.num_actual_tokens,
            query_start_loc=step.query_start_loc,
            slot_mapping=step.slot_mapping,
            num_decodes=step.num_reqs,
            num_decode_tokens=step.num_actual_tokens,
            num_prefills=0,
            decode=DecodeMetadata(
                block_table=step.block_table_tensor[: step.num_reqs],
                seq_lens=step.dcp_local_seq_lens[: step.num_reqs] if is_sharded else lengths,
                dcp_tot_seq_lens=lengths if is_sharded else None,
                q_offsets=None if is_uniform else step.query_start_loc[: step.num_reqs + 1],
                plan=self._plan,
            ),
        )


class Impl(CommonImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *,
        topk_indices_buffer: Tensor | None,
        index_group_builder: object = None,
        **layer: Any,
    ) -> None:
        super().__init__(**layer)
        self.init_topk_indices_buffer(self.indexer, topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """vLLM's back ends start turning positions into slots here. libmla reads positions."""

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor]:
        step, tokens = attn_metadata.decode, attn_metadata.num_actual_tokens
        options = {
            "indices": step.by_request(self.topk_indices_buffer[:tokens]),
            "by_position": True,
        }
        if tokens > MOST_DECODE_TOKENS:
            return self.attend_to_cache(tensors.prefill, q, cache, step, layer._k_scale, **options)
        options.update(step.take_plan())
        return self.attend_to_cache(tensors.decode, q, cache, step, layer._k_scale, **options)


class Backend(CommonBackend):
    @staticmethod
    def get_name() -> str:
        return SPARSE

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @classmethod
    def is_sparse(cls) -> bool:
        return True
