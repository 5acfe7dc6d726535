"""The dense back end. Decode reads the latent cache, and prefill expands it in chunks."""

from __future__ import annotations

from typing import Any

from libmla import tensors
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from . import DENSE
from .common import CommonBackend, CommonImpl, DecodeMetadata
from .prefill import PrefillBackend


class Builder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM
    # Up to this many tokens, a request reads the cache rather than expand it.
    reorder_batch_threshold = 128

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any
    ) -> None:
        super().__init__(
            kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True
        )
        self._plan = tensors.empty_plan(device)
        if vllm_config.attention_config.mla_prefill_backend is None:
            layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
            sizes = (
                layer.kv_lora_rank,
                layer.qk_nope_head_dim,
                layer.qk_rope_head_dim,
                layer.v_head_dim,
            )
            self._prefill_backend = PrefillBackend(
                layer.num_heads, layer.scale, *sizes, vllm_config
            )

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        dcp_tot_seq_lens_device: Tensor | None,
        **_: Any,
    ) -> DecodeMetadata:
        return DecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            q_offsets=None,
            plan=self._plan,
        )


class Impl(CommonImpl):
    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self._run = get_current_vllm_config().parallel_config.cp_kv_cache_interleave_size

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor]:
        step = attn_metadata.decode
        options = step.take_plan()
        if step.dcp_tot_seq_lens is not None:
            options.update(
                partition_ranks=self.dcp_world_size,
                partition_rank=self.dcp_rank,
                partition_run=self._run,
                total_lens=step.dcp_tot_seq_lens,
            )
        return self.attend_to_cache(
            tensors.decode, q, cache, step, layer._k_scale, causal=True, **options
        )

    def _expand(self, latent: Tensor, rope: Tensor) -> dict[str, Tensor]:
        """A key and a value for each head. All heads read the one RoPE part where it is."""
        rows = self.kv_b_proj(latent)[0].unflatten(-1, (self.num_heads, -1))
        k, v = rows.split([self.qk_nope_head_dim, self.v_head_dim], -1)
        return {"k": k, "k_rope": rope, "v": v}

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        cache: Tensor,
        attn_metadata: Any,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        step = attn_metadata.prefill
        backend, context = step.prefill_backend, step.chunked_context
        # With context parallelism, vLLM gathers the cached keys from all ranks.
        if not isinstance(backend, PrefillBackend) or (context and self.dcp_world_size > 1):
            inputs = (q, kv_c_normed, k_pe, cache, attn_metadata, k_scale)
            super().forward_mha(*inputs, output, output_scale)
            return
        out = output.view(-1, self.num_heads, self.v_head_dim)
        _, lse = backend.attend(q, None, out=out, **self._expand(kv_c_normed, k_pe))
        for chunk in context.chunks if context else ():
            rows = tensors.cache_gather(
                cache,
                step.block_table[chunk.request_slice],
                chunk.cu_seq_lens,
                starts=chunk.starts,
                out=context.workspace[: chunk.num_context_tokens],
                **self.cache_options(k_scale),
            ).to(q.dtype)
            keys = self._expand(rows[:, : self.kv_lora_rank], rows[:, None, self.kv_lora_rank :])
            own = chunk.token_slice
            part, part_lse = backend.attend(q[own], chunk, **keys)
            tensors.merge([out[own], part], [lse[own], part_lse], out=out[own], lse=lse[own])


class Backend(CommonBackend):
    @staticmethod
    def get_name() -> str:
        return DENSE

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl
