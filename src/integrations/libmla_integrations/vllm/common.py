"""What the dense and the sparse back end share: the cache, and a step's decode call."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from libmla import tensors
from libmla.tensors._call import is_capturing
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
)
from vllm.platforms import current_platform

from .. import refuse


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    """The requests of a step that attend to the latent cache itself."""

    q_offsets: Tensor | None  # None if all requests have the same number of tokens
    plan: Tensor  # the builder's, so that a captured graph finds it at every replay
    _planned_in_capture: bool | None = field(default=None, init=False)  # None until it is planned

    def by_request(self, tokens: Tensor) -> Tensor:
        """Gives [tokens, ...] the axes that libmla wants with these offsets."""
        is_ragged = self.q_offsets is not None
        return tokens if is_ragged else torch.unflatten(tokens, 0, (len(self.seq_lens), -1))

    def take_plan(self) -> dict[str, Any]:
        """The option with which the step's first layer writes the plan, and the others read it."""
        # A graph must write the plan itself, though its warm-up may have had this same step.
        is_captured = is_capturing(self.plan.device)
        is_planned, self._planned_in_capture = self._planned_in_capture == is_captured, is_captured
        return {"plan" if is_planned else "new_plan": self.plan}


class CommonBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        "auto",
        "bfloat16",
        "float16",
        "fp8",
        "fp8_e4m3",
        "fp8_ds_mla",
    ]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return 64

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return not current_platform.is_cuda() or capability.major >= 8


class CommonImpl(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_mtp_with_cp_non_trivial_interleave_size = True
    supports_pcp = False

    def __init__(
        self,
        *,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        logits_soft_cap: float | None,
        **layer: Any,
    ) -> None:
        unsupported = {
            "alibi_slopes": alibi_slopes,
            "sliding_window": sliding_window,
            "logits_soft_cap": logits_soft_cap,
        }
        refuse("vLLM", dict(unsupported))
        super().__init__(**unsupported, **layer)
        # libmla multiplies 16-bit queries by an FP8 cache as they are.
        self.supports_quant_query_input = False

    def cache_options(self, k_scale: Tensor) -> dict[str, Any]:
        if self.kv_cache_dtype not in ("fp8", "fp8_e4m3"):
            return {}
        return {"cache_scale": k_scale, "cache_fnuz": current_platform.is_fp8_fnuz()}

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        # The keys may be padded for a graph, past the end of the slots.
        slots = slot_mapping.flatten()
        latent, rope = kv_c_normed[: len(slots)], k_pe[: len(slots), 0]
        tensors.cache_append(kv_cache, latent, slots, keys_rope=rope, **self.cache_options(k_scale))

    def attend_to_cache(
        self,
        call: Any,
        q: Tensor | tuple[Tensor, Tensor],
        cache: Tensor,
        step: DecodeMetadata,
        k_scale: Tensor,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """`call` is decode or prefill. Returns [tokens, heads, kv_lora_rank] and the LSE."""
        if isinstance(q, tuple):
            q, options["q_rope"] = q[0], step.by_request(q[1])
        out, lse = call(
            step.by_request(q),
            cache,
            q_offsets=step.q_offsets,
            page_table=step.block_table,
            kv_lens=step.seq_lens,
            d_v=self.kv_lora_rank,
            softmax_scale=self.scale,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **self.cache_options(k_scale),
            **options,
        )
        return out.flatten(0, -3), lse.flatten(0, -2)
