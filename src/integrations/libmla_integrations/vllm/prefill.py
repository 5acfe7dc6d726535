"""Attention over expanded keys and values, as a prefill back end of vLLM's."""

from __future__ import annotations

from typing import Any

from libmla import tensors
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from . import DENSE


class PrefillBackend(MLAPrefillBackend):
    """vLLM's own functions want an LSE of [heads, tokens]."""

    @staticmethod
    def get_name() -> str:
        return DENSE

    @classmethod
    def supports_mla_dimensions(cls, sizes: Any) -> bool:
        return bool(max(sizes.qk_nope_head_dim + sizes.qk_rope_head_dim, sizes.v_head_dim) <= 256)

    def supports_out(self) -> bool:
        return True

    def attend(self, q: Tensor, chunk: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Attends to a chunk of cached keys, or with None, to the step's own keys causally."""
        offsets = (self._prefill_metadata if chunk is None else chunk).query_start_loc
        return tensors.prefill(
            q,
            q_offsets=offsets,
            kv_offsets=offsets if chunk is None else chunk.cu_seq_lens,
            causal=chunk is None,
            softmax_scale=self.scale,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
            **options,
        )

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        results = self.attend(q, None, k=k, v=v, out=out, transposed_lse=True)
        return results if return_softmax_lse else results[0]

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return self.attend(q, chunk, k=k, v=v, out=out, transposed_lse=True)
