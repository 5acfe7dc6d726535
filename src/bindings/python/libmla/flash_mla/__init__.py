"""FlashMLA's forward interface, with what vLLM's and SGLang's forks and Hygon's port add to it.

    from libmla import flash_mla    # in place of: import flash_mla

Tensors are on the CPU or a GPU. Calls go on the current stream, and can be compiled or
captured in a graph.
"""

from .. import __version__
from ._decode import flash_mla_with_kvcache
from ._plan import (
    FlashMLASchedMeta,
    get_mla_decoding_metadata,
    get_mla_metadata,
    sparse_decode_num_sm_parts,
)
from ._prefill import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_mla_sparse_fwd,
    flash_mla_sparse_fwd_small_heads,
)
from ._variants import (
    flash_mla_with_kvcache_fp8,
    flash_mla_with_kvcache_fp8_with_cat,
    flash_mla_with_kvcache_q_nope_pe,
    flash_mla_with_kvcache_quantization,
    flash_mla_with_kvcache_quantization_q_nope_pe,
)

get_mla_decoding_metadata_dense_fp8 = get_mla_decoding_metadata
flash_mla_with_kvcache_kvfp8 = flash_mla_with_kvcache_qkvfp8 = flash_mla_with_kvcache_fp8


def has_legacy() -> bool:
    """Whether calls take `use_legacy=True`."""
    return True


__all__ = [
    "FlashMLASchedMeta",
    "__version__",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_sparse_fwd_small_heads",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "flash_mla_with_kvcache_fp8_with_cat",
    "flash_mla_with_kvcache_kvfp8",
    "flash_mla_with_kvcache_q_nope_pe",
    "flash_mla_with_kvcache_qkvfp8",
    "flash_mla_with_kvcache_quantization",
    "flash_mla_with_kvcache_quantization_q_nope_pe",
    "get_mla_decoding_metadata",
    "get_mla_decoding_metadata_dense_fp8",
    "get_mla_metadata",
    "has_legacy",
    "sparse_decode_num_sm_parts",
]
