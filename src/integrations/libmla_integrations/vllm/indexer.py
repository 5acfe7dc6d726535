"""The indexer: it prepares a step's index queries and keys, and lists the best positions for each token."""

from typing import Any

import torch
from libmla import tensors
from libmla.tensors._call import is_capturing
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.platforms import current_platform
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backend import AttentionBackend

from . import SELECT_OPERATOR, SPARSE, is_chosen, sharded_select
from .sparse import Builder


class IndexBackend(AttentionBackend):
    """Gives an index cache the same description of a step as the attention has."""

    @staticmethod
    def get_name() -> str:
        return "LIBMLA_INDEXER"

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


def reserve_select_workspace(device: torch.device) -> None:
    """For a step with no metadata, in which vLLM measures the most memory that a layer takes."""
    torch.empty(256 << 20, dtype=torch.uint8, device=device)


@eager_break_during_capture  # type: ignore[untyped-decorator]
def _select(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    rope_halves: bool,
    norm_weight: Tensor,
    norm_bias: Tensor,
    epsilon: float,
    lists: Tensor,
    cache_name: str,
    run: int,
) -> None:
    """q, k and weights are as their projections leave them."""
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):
        reserve_select_workspace(q.device)
        return
    metadata, cache = (
        context.attn_metadata[cache_name],
        context.no_compile_layers[cache_name].kv_cache,
    )
    step, tokens = metadata.decode, metadata.num_actual_tokens
    is_fnuz = current_platform.is_fp8_fnuz()
    shared: dict[str, Any] = {
        "positions": positions[:tokens],
        "cos_sin": cos_sin,
        "rope_first": True,
        "rope_halves": rope_halves,
        "amax_floor": 1e-4,
    }
    norm: dict[str, Any] = {"norm_weight": norm_weight, "norm_bias": norm_bias, "epsilon": epsilon}
    slots = metadata.slot_mapping[:tokens]
    tensors.prepare(
        k[:tokens], norm="layer", cache=cache, slots=slots, cache_fnuz=is_fnuz, **norm, **shared
    )
    codes, _, folded = tensors.prepare(
        q[:tokens],
        out_dtype=current_platform.fp8_dtype(),
        head_weights=weights[:tokens],
        head_factor=(q.shape[1] * q.shape[2]) ** -0.5,
        **shared,
    )
    assert codes is not None and folded is not None
    q, weights, lists = codes, folded, lists[:tokens]
    # A captured graph must have room for the longest request of any replay.
    room = None if is_capturing(q.device) else max(metadata.max_seq_len, 1)
    options: dict[str, Any] = {"max_kv_len": room, "cache_fnuz": is_fnuz, "by_position": True}
    if step.dcp_tot_seq_lens is not None:
        sharded_select.select_across_ranks(q, weights, cache, lists, metadata, run, **options)
        return
    tensors.select(
        step.by_request(q),
        step.by_request(weights),
        cache,
        lists.shape[1],
        out=step.by_request(lists),
        q_offsets=step.q_offsets,
        page_table=step.block_table,
        kv_lens=step.seq_lens,
        causal=True,
        **options,
    )


direct_register_custom_op(
    op_name=SELECT_OPERATOR,
    op_func=_select,
    mutates_args=["lists"],
    fake_impl=lambda *_: None,
    dispatch_key=current_platform.dispatch_key,
)


class Selector(SparseAttnIndexer):
    """Holds what the indexer's operator needs."""

    def __init__(self, k_cache: Any, *sizes_and_lists: Any) -> None:
        # The base class needs DeepGEMM on CUDA, and chooses among kernels that this does not use.
        torch.nn.Module.__init__(self)
        config = get_current_vllm_config()
        self.run = config.parallel_config.cp_kv_cache_interleave_size
        if not is_chosen(config.attention_config.backend):
            raise ValueError(f"this process has run {SPARSE}; start another for another back end")
        k_cache.get_attn_backend = lambda: IndexBackend


class Indexer(deepseek_v2.Indexer):
    """vLLM's layer and weights. All that follows its two projections is libmla's."""

    def forward(
        self, hidden_states: Tensor, qr: Tensor, positions: Tensor, rotary_emb: Any
    ) -> Tensor:
        q = self.wq_b(qr)[0].view(-1, self.n_head, self.head_dim)
        k, weights = self.wk_weights_proj(hidden_states)[0].split([self.head_dim, self.n_head], -1)
        rope = positions, rotary_emb.cos_sin_cache, rotary_emb.is_neox_style
        norm = self.k_norm.weight, self.k_norm.bias, self.k_norm.eps
        lists: Tensor = self.topk_indices_buffer
        select = getattr(torch.ops.vllm, SELECT_OPERATOR)
        select(q, k, weights, *rope, *norm, lists, self.k_cache.prefix, self.indexer_op.run)
        return lists
