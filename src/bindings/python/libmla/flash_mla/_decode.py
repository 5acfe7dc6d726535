"""Dense and sparse decode."""

from __future__ import annotations

import operator

import torch
from torch import Tensor

from ..tensors._attention import decode_operator
from ..tensors._description import Inputs
from ..tensors._operator import given, require_tensor
from ..tensors._tracing import is_eager
from ._names import rename
from ._plan import FlashMLASchedMeta, decode_with_plan
from ._types import refuse_float32

Schedule = FlashMLASchedMeta | Tensor

_NAMES = {
    "cache": "k_cache",
    "cache_scale": "descale_k",
    "d_v": "head_dim_v",
    "kv_lens": "cache_seqlens",
    "page_table": "block_table",
    "q_rope": "q_pe",
    "q_scale": "descale_q",
    "request_topk_lengths": "topk_length",
    "second_cache": "extra_k_cache",
    "second_indices": "extra_indices_in_kvcache",
    "second_request_topk_lengths": "extra_topk_length",
    "sinks": "attn_sink",
}

# The formats that `use_legacy` selects, by the bytes in a token, and the names of `kv_format`,
# both of which mean float32 scales.
_LEGACY_FORMATS = {528: "fp8_528_split", 288: "fp4_288_split"}
_KV_FORMATS = ("V32", "V32_NO_ROPE")

# With `heads_per_group`, an index has one bit for each token of its group, above its slot.
_SLOT_BITS, _MOST_GROUPED_TOKENS = 26, 5


def _has_request_scales(q: Tensor, inputs: Inputs) -> bool:
    for name in ("q_scale", "cache_scale"):
        scale = inputs.get(name)
        if isinstance(scale, Tensor) and scale.numel() > 1 and scale.shape == q.shape[:1]:
            return True
    return False


def _decode_each_request(q: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """The library takes one scale a call."""
    outs, lses = [], []
    for request in range(len(q)):
        own = dict(inputs)
        for name in ("q", "q_rope", "page_table", "kv_lens", "q_scale", "cache_scale", "out"):
            if name in own and own[name].shape[:1] == q.shape[:1]:
                own[name] = own[name][request : request + 1]
        decode_operator(q, own)
        outs.append(own["out"])
        lses.append(own["lse"])
    return inputs["out"] if "out" in inputs else torch.cat(outs), torch.cat(lses)


def decode(
    inputs: Inputs, d_v: int, schedule: Schedule, softmax_scale: float | None, causal: bool
) -> tuple[Tensor, Tensor]:
    """`inputs` are by the names that libmla.tensors.decode has for them."""
    q = inputs.get("q")
    if not isinstance(q, Tensor) or q.ndim != 4:
        require_tensor("q", q, 4)
    assert q is not None
    refuse_float32(q)
    # Each of these three may be a tensor of one value.
    inputs["d_v"] = d_v if isinstance(d_v, int) else operator.index(d_v)
    inputs["causal"] = bool(causal)
    if softmax_scale is not None:
        inputs["softmax_scale"] = float(softmax_scale)
    inputs["transposed_lse"] = inputs["positive_empty_lse"] = True
    try:
        if ("cache_scale" in inputs or "q_scale" in inputs) and _has_request_scales(q, inputs):
            return _decode_each_request(q, inputs)
        # A traced graph cannot keep a plan in a Python object.
        if isinstance(schedule, FlashMLASchedMeta) and is_eager(q):
            decode_with_plan(schedule, q, inputs)
        elif isinstance(schedule, (FlashMLASchedMeta, Tensor)):
            decode_operator(q, inputs)
        else:
            kind = type(schedule).__name__
            raise TypeError(f"tile_scheduler_metadata is a {kind}; get one from get_mla_metadata")
    except (TypeError, ValueError) as error:
        rename(error, _NAMES)
        raise
    return inputs["out"], inputs["lse"]


def _name_formats(inputs: Inputs, kv_format: str | None) -> None:
    """Adds the caches' formats to a call with `use_legacy` or `kv_format`."""
    if kv_format is not None and kv_format not in _KV_FORMATS:
        raise ValueError(f"kv_format is {kv_format!r}; it must be None or in {list(_KV_FORMATS)}")
    require_tensor("q", inputs.get("q"))
    # With other queries, a cache's size gives its format.
    if inputs["q"].shape[-1] != 512:
        return
    for name in ("cache", "second_cache"):
        if isinstance(cache := inputs.get(name), Tensor):
            stored = "fp8_528_f32" if kv_format else _LEGACY_FORMATS.get(cache.shape[-1])
            if stored is not None:
                inputs[f"{name}_format"] = stored


def _ungroup(q: Tensor, indices: Tensor | None, heads: int) -> tuple[Tensor, Tensor]:
    """Gives each of the tokens that share a row of q its own row, and its own list."""
    require_tensor("indices", indices, 3)
    assert indices is not None
    tokens, rest = divmod(q.shape[2], heads)
    if rest != 0 or not 0 < tokens <= _MOST_GROUPED_TOKENS:
        raise ValueError(
            f"heads_per_group is {heads}; q's {q.shape[2]} heads must be 1 to "
            f"{_MOST_GROUPED_TOKENS} times that"
        )
    bits = torch.arange(_SLOT_BITS, _SLOT_BITS + tokens, dtype=torch.int32, device=q.device)
    lists = indices[:, :, None]
    is_seen = (lists >= 0) & ((lists >> bits[:, None]) & 1 == 1)
    lists = torch.where(is_seen, lists & ((1 << _SLOT_BITS) - 1), -1)
    return torch.unflatten(q, 2, (tokens, heads)).flatten(1, 2), lists.flatten(1, 2)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Schedule,
    num_splits: object = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    *,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    heads_per_group: int = 0,
) -> tuple[Tensor, Tensor]:
    """Attends q, [batch, q_len, heads, d_qk], to a cache of [pages, page_size, kv_heads, row].

    The keys are those of `block_table`, [batch, pages], and `cache_seqlens`, [batch]; or else the
    slots in `indices`, [batch, q_len, topk], with any in the extra cache. List lengths are [batch],
    and `attn_sink` is [heads]. The cache's type and row give its format, so `is_fp8_kvcache` goes
    unused, as does `num_splits`. Where several formats fit, `use_legacy` and `kv_format` choose.

    Returns out, [batch, q_len, heads, head_dim_v], and the LSE, [batch, heads, q_len], which is +inf
    for a row that sees no key.
    """
    if indices is not None and causal:
        raise ValueError("causal is True; it must be False with indices, which have no order")
    if heads_per_group:
        require_tensor("q", q, 4)
        if extra_k_cache is not None or out is not None:
            raise ValueError("heads_per_group goes with neither extra_k_cache nor out")
        grouped = q.shape[:3]
        q, indices = _ungroup(q, indices, heads_per_group)
    # Each input costs time on the host, so those that few calls have are looked at together.
    inputs: Inputs = {"q": q, "cache": k_cache}
    if indices is None:
        inputs["page_table"], inputs["kv_lens"] = block_table, cache_seqlens
    else:
        inputs["indices"] = indices
    if not (
        topk_length
        is attn_sink
        is extra_k_cache
        is extra_indices_in_kvcache
        is extra_topk_length
        is descale_q
        is descale_k
        is out
        is None
    ):
        inputs |= given(
            request_topk_lengths=topk_length,
            sinks=attn_sink,
            second_cache=extra_k_cache,
            second_indices=extra_indices_in_kvcache,
            second_request_topk_lengths=extra_topk_length,
            q_scale=descale_q,
            cache_scale=descale_k,
            out=out,
        )
    if enable_batch_invariant:
        inputs["batch_invariant"] = True
    if use_legacy or kv_format is not None:
        _name_formats(inputs, kv_format)
    values, lse = decode(inputs, head_dim_v, tile_scheduler_metadata, softmax_scale, causal)
    if heads_per_group:
        return values.view(*grouped, values.shape[-1]), lse.mT.reshape(grouped).mT
    return values, lse
