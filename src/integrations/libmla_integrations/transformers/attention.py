"""The attention function and its mask, for DeepSeek-V3 and V3.2.

The stock layers expand every cached row into a key and a value for each head, at every step. With
this implementation they pass the latent rows on, and only a prompt's are expanded.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from libmla import tensors
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention

from .cache import NAME

_LAYERS = (DeepseekV3Attention, DeepseekV32Attention)
_MOST_DECODE_QUERIES = 16


def _mask(attention_mask: Tensor | None = None, **sizes: Any) -> Tensor | None:
    """None for a causal mask; [batch] if requests also start with padding; else every entry."""
    keys = sizes["kv_length"]
    is_causal = sizes["mask_function"] is causal_mask_function and sizes["kv_offset"] == 0
    if is_causal and sizes["q_offset"] + sizes["q_length"] == keys:
        if attention_mask is None or attention_mask.all():
            return None
        if attention_mask.shape[1] == keys and (attention_mask.int().diff() >= 0).all():
            return (~attention_mask).sum(1, dtype=torch.int32)
    sizes.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    return sdpa_mask(attention_mask=attention_mask, **sizes)  # type: ignore[no-any-return]


def _mask_options(mask: Tensor | None, lengths: Tensor, keys: int) -> dict[str, Any]:
    if mask is None:
        return {"causal": True, "kv_lens": lengths}
    if mask.ndim == 1:
        return {"causal": True, "kv_lens": lengths - mask, "kv_starts": mask}
    bias = torch.where(mask, 0, -math.inf).half() if mask.dtype == torch.bool else mask
    return {"kv_lens": lengths, "bias": bias[..., :keys].transpose(1, 2)}


def _expansion(module: Any, like: Tensor) -> Tensor:
    """The matrix of kv_b_proj, as [heads, key and value of a head, latent values]."""
    projection = module.kv_b_proj
    if type(projection) is torch.nn.Linear:
        matrix: Tensor = projection.weight
    else:
        # A quantized or adapted layer shows its matrix only by what it does.
        matrix = projection(torch.eye(module.kv_lora_rank, dtype=like.dtype, device=like.device)).T
    return torch.unflatten(matrix, 0, (-1, module.qk_nope_head_dim + module.v_head_dim))


def _attend(
    module: Any,
    query: Tensor,
    latent: Tensor,
    rope: Tensor,
    mask: Tensor | None,
    scaling: float,
    dropout: float = 0,
    indices: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The tensors are [batch, heads, tokens, width], and the keys have one head."""
    if not isinstance(module, _LAYERS):
        raise TypeError(f"{NAME} runs DeepSeek-V3 and V3.2, and not {type(module).__name__}")
    if dropout != 0:
        raise ValueError(f"attention dropout is {dropout}; {NAME} needs it to be 0")
    q, (batch, _heads, keys, _width) = query.transpose(1, 2), latent.shape
    widths = [module.qk_nope_head_dim, module.v_head_dim]
    lengths = q.new_full((batch,), keys, dtype=torch.int32)
    if indices is None:
        options = _mask_options(mask, lengths, keys)
    else:
        options = {"indices": indices.int(), "by_position": True, "kv_lens": lengths}

    if indices is None and q.shape[1] == keys:
        k, v = module.kv_b_proj(latent[:, 0]).unflatten(-1, (q.shape[2], -1)).split(widths, -1)
        options.update(k=k, k_rope=rope.transpose(1, 2), v=v)
        return tensors.prefill(q, softmax_scale=scaling, **options)[0], None

    if layer := getattr(latent, "paged_layer", None):
        options.update(cache=layer.pages, page_table=layer.page_table)
    else:
        # In any other cache, a request's rows are one page.
        table = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]
        options.update(cache=latent[:, 0], cache_rope=rope[:, 0], page_table=table)
    to_key, to_value = torch.split(_expansion(module, q), widths, 1)
    call = tensors.decode if q.shape[1] <= _MOST_DECODE_QUERIES else tensors.prefill
    out, _lse = call(
        torch.einsum("bqhn,hnl->bqhl", q[..., : widths[0]], to_key),
        q_rope=q[..., widths[0] :],
        d_v=module.kv_lora_rank,
        softmax_scale=scaling,
        **options,
    )
    return torch.einsum("bqhl,hvl->bqhv", out, to_value), None


def _unless_chosen(expand: Callable[..., Any]) -> Callable[..., Any]:
    def expand_kv(module: Any, latent: Tensor, rope: Tensor) -> Any:
        is_chosen = module.config._attn_implementation == NAME
        return (latent, rope) if is_chosen else expand(module, latent, rope)

    return expand_kv


def register() -> None:
    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _mask)
    for layer in _LAYERS:
        layer.expand_kv = _unless_chosen(layer.expand_kv)
