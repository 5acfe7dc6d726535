"""FlashMLA's call that has all the steps from the query projection to the output projection.

Those are an optional RMS norm and RoPE of the queries, sparse attention, the inverse RoPE, and a
cast to e4m3. Both projections' weights are permuted once, so that their rows of all heads are
interleaved in pieces: 16 values at a time in q, and 32 at a time in each group of output heads.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import tensors
from ..tensors._operator import require_tensor
from ._decode import flash_mla_with_kvcache
from ._names import rename
from ._plan import FlashMLASchedMeta
from ._prefill import SPARSE_NAMES, checked_sparse_kv

_Q_PIECE, _OUT_PIECE = 16, 32
_WORD_SCALES = 4  # e8m0 codes in an int32
_AMAX_FLOOR = 1e-4


def _swap_pieces(x: Tensor, axis: int, outer: int, piece: int) -> Tensor:
    """Reorders one axis from [outer, inner, piece] to [inner, outer, piece]."""
    pieces = torch.unflatten(x, axis, (outer, -1, piece))
    return pieces.transpose(axis, axis + 1).flatten(axis, axis + 2)


def _swap_codes(codes: Tensor, axis: int, outer: int, piece: int) -> Tensor:
    """The same for FP8, which not every PyTorch can copy with strides."""
    return _swap_pieces(codes.view(torch.uint8), axis, outer, piece).contiguous().view(codes.dtype)


def _swap_scales(words: Tensor, outer: int) -> Tensor:
    """The same for the last axis of packed scales, of which each piece has one."""
    codes = words.contiguous().flatten().view(torch.uint8)
    codes = codes.view(*words.shape[:-1], _WORD_SCALES * words.shape[-1])
    return _swap_pieces(codes, words.ndim - 1, outer, 1).contiguous().view(torch.int32)


def _rows_adjacent(words: Tensor, axis: int) -> Tensor:
    """DeepGEMM's layout of scales: `axis` is contiguous, and padded to a multiple of 16 bytes."""
    rows = words.movedim(axis, -1)
    padded = rows.new_zeros((*rows.shape[:-1], (rows.shape[-1] + 3) // 4 * 4))
    return padded[..., : rows.shape[-1]].copy_(rows).movedim(-1, axis)


class _Steps(NamedTuple):
    """The arguments that prefill and decode both start with."""

    enable_q_norm: bool
    rms_norm_eps: float
    token_positions: Tensor
    is_rope_neox_style: bool
    rope_dim: int
    cos_sin_cache: Tensor
    n_wv_group: int
    num_per_channels: int
    use_tma_aligned_col_major_sf: bool
    round_sf: bool
    use_packed_ue8m0: bool

    def check(self, q: Tensor) -> None:
        require_tensor("q", q, 3)
        require_tensor("cos_sin_cache", self.cos_sin_cache, 2)
        fixed = {
            "rope_dim": self.cos_sin_cache.shape[-1],
            "num_per_channels": _OUT_PIECE,
            **dict.fromkeys(["use_tma_aligned_col_major_sf", "round_sf", "use_packed_ue8m0"], True),
        }
        for name, value in fixed.items():
            if getattr(self, name) != value:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be {value}")
        if self.n_wv_group < 1 or q.shape[1] % self.n_wv_group != 0:
            raise ValueError(
                f"n_wv_group is {self.n_wv_group}; it must divide q's {q.shape[1]} heads"
            )

    def _rope(self) -> dict[str, Any]:
        return {
            "positions": self.token_positions,
            "cos_sin": self.cos_sin_cache,
            "rope_halves": bool(self.is_rope_neox_style),
        }

    def queries(self, q: Tensor) -> Tensor:
        """Returns q in the order of its heads, after the norm and RoPE."""
        self.check(q)
        norm: dict[str, Any] = (
            {"norm": "rms", "epsilon": self.rms_norm_eps} if self.enable_q_norm else {}
        )
        heads = _swap_pieces(q.flatten(1), 1, q.shape[2] // _Q_PIECE, _Q_PIECE).view(q.shape)
        turned = tensors.prepare(heads, **(self._rope() | norm)).out
        assert turned is not None
        return turned

    def cast_options(self) -> dict[str, Any]:
        cast = {"group_size": _OUT_PIECE, "amax_floor": _AMAX_FLOOR, "scales_dtype": torch.int32}
        return self._rope() | cast

    def interleaved(self, codes: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        """Reorders the output's codes and scales for the permuted output projection."""
        group = codes.shape[1] // self.n_wv_group
        codes, words = (torch.unflatten(x, 1, (-1, group)).flatten(2) for x in (codes, words))
        scales = _rows_adjacent(_swap_scales(words, group), 0)
        return _swap_codes(codes, 2, group, _OUT_PIECE), scales


def prefill(
    enable_q_norm: bool,
    rms_norm_eps: float,
    token_positions: Tensor,
    is_rope_neox_style: bool,
    rope_dim: int,
    cos_sin_cache: Tensor,
    n_wv_group: int,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The steps around flash_mla_sparse_fwd, whose arguments start at q.

    Returns the output, [tokens, n_wv_group, a group's values] of e4m3; its e8m0 scales, four to an
    int32; the max logits; and the LSE.
    """
    norm = enable_q_norm, rms_norm_eps
    rope = token_positions, is_rope_neox_style, rope_dim, cos_sin_cache
    cast = n_wv_group, num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    steps = _Steps(*(norm + rope + cast))
    turned = steps.queries(q)
    kv = checked_sparse_kv(q, kv, indices, attn_sink)
    if kv.shape[1] != 1:
        raise ValueError(f"kv has {kv.shape[1]} heads; it must have one")
    max_logits = q.new_empty(q.shape[:2], dtype=torch.float32)
    try:
        codes, words, lse = tensors.prefill_and_cast(
            turned[None],
            kv,
            indices=indices[None, :, 0],
            topk_lengths=None if topk_length is None else topk_length[None],
            d_v=d_v,
            softmax_scale=None if sm_scale is None else float(sm_scale),
            sinks=attn_sink,
            max_logits=max_logits[None],
            positive_empty_lse=True,
            **steps.cast_options(),
        )
    except (TypeError, ValueError) as error:
        rename(error, SPARSE_NAMES)
        raise
    return *steps.interleaved(codes[0], words[0]), max_logits, lse[0]


def decode(
    enable_q_norm: bool,
    rms_norm_eps: float,
    token_positions: Tensor,
    is_rope_neox_style: bool,
    rope_dim: int,
    cos_sin_cache: Tensor,
    n_wv_group: int,
    num_per_channels: int,
    use_tma_aligned_col_major_sf: bool,
    round_sf: bool,
    use_packed_ue8m0: bool,
    q: Tensor,
    k_cache: Tensor,
    indices_in_kvcache: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    use_legacy: bool = False,
) -> tuple[Tensor, ...]:
    """As prefill, over one or two paged caches, with a list and a length for each token.

    `use_legacy` is as in flash_mla_with_kvcache. Returns the output, its scales and the LSE.
    """
    norm = enable_q_norm, rms_norm_eps
    rope = token_positions, is_rope_neox_style, rope_dim, cos_sin_cache
    cast = n_wv_group, num_per_channels, use_tma_aligned_col_major_sf, round_sf, use_packed_ue8m0
    steps = _Steps(*(norm + rope + cast))
    out, lse = flash_mla_with_kvcache(
        steps.queries(q)[:, None],
        k_cache,
        None,
        None,
        d_v,
        FlashMLASchedMeta(),
        softmax_scale=sm_scale,
        indices=indices_in_kvcache[:, None],
        attn_sink=attn_sink,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=None
        if extra_indices_in_kvcache is None
        else extra_indices_in_kvcache[:, None],
        topk_length=topk_length,
        extra_topk_length=extra_topk_length,
        use_legacy=use_legacy,
    )
    codes, words, _ = tensors.prepare(
        out[:, 0], inverse=True, out_dtype=torch.float8_e4m3fn, **steps.cast_options()
    )
    assert codes is not None and words is not None
    return *steps.interleaved(codes, words), lse[..., 0]


def permute_q_b_proj(
    weight_and_sf: tuple[Tensor, Tensor], h_q: int, d_q: int
) -> tuple[Tensor, Tensor]:
    """Reorders the rows of an FP8 weight, [h_q * d_q, rank], and those of its packed scales."""
    weight, words = weight_and_sf
    if len(weight) != h_q * d_q or len(words) != h_q * d_q:
        raise ValueError(
            f"the weight and its scales have {len(weight)} and {len(words)} rows; both must have {h_q * d_q}"
        )
    return _swap_codes(weight, 0, h_q, _Q_PIECE), _rows_adjacent(
        _swap_pieces(words, 0, h_q, _Q_PIECE), 0
    )


def permute_wv_proj(
    weight_and_sf: tuple[Tensor, Tensor], wv_group_size: int, d_o: int
) -> tuple[Tensor, Tensor]:
    """Reorders the columns of an FP8 weight, [groups, rank, wv_group_size * d_o], and of its scales.

    There must be a scale for each 32 columns.
    """
    weight, words = weight_and_sf
    columns = wv_group_size * d_o
    if weight.shape[-1] != columns or words.shape[-1] * _WORD_SCALES * _OUT_PIECE != columns:
        raise ValueError(
            f"the weight has {weight.shape[-1]} columns, and its scales {words.shape[-1]}; they must "
            f"have {columns} and {columns // (_WORD_SCALES * _OUT_PIECE)}"
        )
    return _swap_codes(weight, 2, wv_group_size, _OUT_PIECE), _rows_adjacent(
        _swap_scales(words, wv_group_size), 1
    )
