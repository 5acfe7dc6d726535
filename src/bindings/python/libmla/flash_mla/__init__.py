"""FlashMLA's forward interface as of its commit 9241ae3, and the variants of Hygon's port.

    from libmla import flash_mla    # in place of: import flash_mla

Tensors are on the CPU or a GPU. Calls go on the current stream, and can be captured in a graph.
"""

from ._decode import flash_mla_with_kvcache
from ._plan import FlashMLASchedMeta, get_mla_metadata
from ._prefill import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_mla_sparse_fwd,
)
from ._variants import (
    flash_mla_with_kvcache_fp8,
    flash_mla_with_kvcache_fp8_with_cat,
    flash_mla_with_kvcache_q_nope_pe,
    flash_mla_with_kvcache_quantization,
    flash_mla_with_kvcache_quantization_q_nope_pe,
)

get_mla_decoding_metadata_dense_fp8 = get_mla_metadata

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "flash_mla_with_kvcache_fp8_with_cat",
    "flash_mla_with_kvcache_q_nope_pe",
    "flash_mla_with_kvcache_quantization",
    "flash_mla_with_kvcache_quantization_q_nope_pe",
    "get_mla_decoding_metadata_dense_fp8",
    "get_mla_metadata",
]
