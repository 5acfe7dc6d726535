"""DeepSeek V4. Importing the model from here gives its attention layers to libmla.

vLLM keeps the projections, the norms of the two latents, and the inverse RoPE, which it fuses with
the output projection.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from libmla import tensors
from libmla.tensors._call import is_capturing
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4 import DeepseekV4ForCausalLM, DeepSeekV4MTP
from vllm.models.deepseek_v4.attention import DeepseekV4Indexer
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.indexer import DeepseekV4IndexerBackend

from . import SPARSE, is_chosen
from .indexer import IndexBackend, reserve_select_workspace
from .sparse import MOST_DECODE_TOKENS

if current_platform.is_cpu():
    from vllm.models.deepseek_v4.cpu import model
    from vllm.models.deepseek_v4.cpu.cpu_sparse import DeepseekV4CPUAttention as StockAttention
else:
    from vllm.models.deepseek_v4.nvidia import model
    from vllm.models.deepseek_v4.nvidia.flashmla import (
        DeepseekV4FlashMLAAttention as StockAttention,
    )

__all__ = ["DeepSeekV4MTP", "DeepseekV4ForCausalLM"]

_AMAX_FLOOR = 1e-4


class Backend(IndexBackend):
    """Of each cache of a layer: its window, its entries, its index keys and its compressors' states."""

    @staticmethod
    def get_name() -> str:
        return f"{SPARSE}_V4"

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 256

    @classmethod
    def supported_kv_cache_layouts(cls) -> Any:
        """These pack pages of different sizes. In any other, vLLM would never free a window's."""
        return DeepseekV4IndexerBackend.supported_kv_cache_layouts()


class Indexer(DeepseekV4Indexer):
    def _get_attn_cls(self) -> Callable[..., torch.nn.Module]:
        """vLLM's own operator needs DeepGEMM on CUDA, and the layer does not call it."""
        return torch.nn.Identity


class Step:
    """One layer's view of the tokens that the scheduler chose. A graph may have padded the tensors."""

    def __init__(self, layer: Attention, metadata: dict[str, Any], positions: Tensor) -> None:
        self.layer, self.metadata = layer, metadata
        self.window = metadata[layer.swa_cache_layer.prefix]
        self.tokens: int = self.window.num_actual_tokens
        self.requests = self.window.decode
        self.rope: dict[str, Any] = {
            "positions": positions[: self.tokens],
            "cos_sin": layer.rotary_emb.cos_sin_cache,
        }

    def store(self, rows: Tensor, cache: Any, **options: Any) -> None:
        """Turns rows by RoPE, and writes them to a layer's cache. Its slots count tokens."""
        slots, ratio = (
            self.metadata[cache.prefix].slot_mapping[: self.tokens],
            options.get("ratio", 1),
        )
        tensors.prepare(
            rows[: self.tokens],
            cache=cache.kv_cache,
            slots=slots if ratio == 1 else slots // ratio,
            amax_floor=_AMAX_FLOOR if cache.kv_cache.dtype == torch.uint8 else None,
            **self.rope,
            **options,
        )

    def compress(self, compressor: Any, projected: Tensor, cache: Any, **options: Any) -> None:
        values, gates = projected[: self.tokens].chunk(2, -1)
        state = compressor.state_cache
        self.store(
            values,
            cache,
            ratio=compressor.compress_ratio,
            overlap=compressor.overlap,
            gates=gates,
            gate_bias=compressor.ape,
            state=state.kv_cache.unflatten(-1, (2, -1)),
            state_indices=self.metadata[state.prefix].decode.block_table,
            q_offsets=self.requests.q_offsets,
            norm="rms",
            norm_weight=compressor.norm.weight,
            epsilon=compressor.rms_norm_eps,
            **options,
        )

    def select(self, q: Tensor, projected: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the step's index keys. Returns each token's best entries, and how many it has."""
        indexer, requests = self.layer.indexer, self.requests
        self.compress(indexer.compressor, projected, indexer.k_cache, hadamard=indexer.head_dim)
        codes, scales, folded = tensors.prepare(
            q[: self.tokens],
            hadamard=indexer.head_dim,
            out_dtype=torch.uint8 if indexer.use_fp4_kv else torch.float8_e4m3fn,
            amax_floor=_AMAX_FLOOR,
            head_weights=weights[: self.tokens],
            head_factor=(indexer.n_head * indexer.head_dim) ** -0.5,
            **self.rope,
        )
        ratio = indexer.compress_ratio
        return tensors.select(
            requests.by_request(codes),
            requests.by_request(folded),
            indexer.k_cache.kv_cache,
            indexer.topk_tokens,
            q_scales=None if scales is None else requests.by_request(scales),
            q_offsets=requests.q_offsets,
            page_table=self.metadata[indexer.k_cache.prefix].decode.block_table,
            kv_lens=requests.seq_lens,
            # A captured graph must have room for the longest request of any replay.
            max_kv_len=None if is_capturing(q.device) else max(self.window.max_seq_len // ratio, 1),
            ratio=ratio,
            causal=True,
            by_position=True,
        )

    def attend(self, q: Tensor, out: Tensor, chosen: tuple[Tensor, Tensor] | None) -> None:
        layer, requests, q = self.layer, self.requests, q[: self.tokens]
        tensors.prepare(q, norm="rms", epsilon=layer.eps, out=q, **self.rope)
        second: dict[str, Any] = {}
        if layer.compressor is not None:
            second = {
                "cache": layer.kv_cache,
                "page_table": self.metadata[layer.prefix].decode.block_table,
            }
            second["kv_lens"] = requests.seq_lens // layer.compress_ratio
            if chosen is None:
                second["ratio"] = layer.compress_ratio
            else:
                second |= {"indices": chosen[0], "topk_lengths": chosen[1], "by_position": True}
        (tensors.prefill if self.tokens > MOST_DECODE_TOKENS else tensors.decode)(
            requests.by_request(q),
            layer.swa_cache_layer.kv_cache,
            out=requests.by_request(out[: self.tokens]),
            q_offsets=requests.q_offsets,
            page_table=requests.block_table,
            kv_lens=requests.seq_lens,
            causal=True,
            window_left=layer.window_size - 1,
            sinks=layer.attn_sink,
            softmax_scale=layer.scale,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **{f"second_{name}": x for name, x in second.items()},
        )


class Attention(StockAttention):
    backend_cls = swa_backend_cls = Backend

    def __init__(self, *arguments: Any, **options: Any) -> None:
        config = get_current_vllm_config()
        if not is_chosen(config.attention_config.backend):
            raise ValueError(f"this process has run {SPARSE}; start another for another back end")
        self._is_fp8: bool = config.cache_config.cache_dtype != "bfloat16"
        super().__init__(*arguments, **options)
        caches = [self.compressor.state_cache] if self.compressor is not None else []
        if self.indexer is not None:
            caches += [self.indexer.k_cache, self.indexer.compressor.state_cache]
        for cache in caches:
            cache.get_attn_backend = lambda: Backend

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _uses_fp8_ds_mla_layout(self) -> bool:
        return self._is_fp8

    def _get_indexer_cls(self, vllm_config: Any) -> type[Indexer]:
        return Indexer

    def _prepare_and_attn(
        self,
        hidden_states: Tensor,
        qr: Tensor,
        kv: Tensor,
        qr_scale: Tensor | None,
        kv_score: Tensor | None,
        indexer_kv_score: Tensor | None,
        indexer_weights: Tensor | None,
        positions: Tensor,
        o_padded: Tensor,
    ) -> None:
        q = self._wq_b_proj(qr, qr_scale).view(o_padded.shape)
        index: tuple[Tensor | None, ...] = ()
        if self.indexer is not None:
            index_q = self.indexer._wq_b_proj(qr, qr_scale).unflatten(-1, (self.indexer.n_head, -1))
            index = (index_q, indexer_kv_score, indexer_weights)
        self._run_step(positions, o_padded, q, kv, kv_score, *index)

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _run_step(
        self,
        positions: Tensor,
        out: Tensor,
        q: Tensor,
        kv: Tensor,
        kv_score: Tensor,
        *index: Tensor,
    ) -> None:
        """`index` is empty, or has the indexer's queries, its compressor's input and its heads' weights."""
        metadata = get_forward_context().attn_metadata
        if not isinstance(metadata, dict):
            reserve_select_workspace(q.device)
            out.zero_()
            return
        step = Step(self, metadata, positions)
        step.store(kv, self.swa_cache_layer)
        if self.compressor is not None:
            step.compress(self.compressor, kv_score, self)
        step.attend(q, out, step.select(*index) if index else None)


# vLLM has no hook for the layer, and finds it by these names.
if current_platform.is_cpu():
    model.DeepseekV4CPUAttention = Attention
else:
    model._select_dsv4_attn_cls = lambda _: Attention
