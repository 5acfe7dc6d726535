"""vLLM's portable sparse models. Importing them from here gives them libmla's indexer."""

from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM, GlmMoeDsaForCausalLM

from .indexer import Indexer

__all__ = ["DeepSeekMTP", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM"]

SparseAttnIndexer.register_oot(Indexer)
