"""vLLM's portable sparse models. Importing them from here gives them libmla's indexer."""

from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM, GlmMoeDsaForCausalLM

from .indexer import Indexer, Selector

__all__ = ["DeepSeekMTP", "DeepseekV3ForCausalLM", "GlmMoeDsaForCausalLM"]

SparseAttnIndexer.register_oot(Selector)
# vLLM has no hook for the layer around that operator, and builds it by this name.
deepseek_v2.Indexer = Indexer
