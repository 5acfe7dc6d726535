"""libmla's operators over PyTorch's tensors, on the CPU or a GPU.

Each function calls the operator of the same name in `torch.ops.libmla`, so it can be compiled,
exported and captured in a graph. Calls go on the current stream. mla.h is the manual of what each
option means, and the docstrings here give the tensors' shapes.
"""

from ._attention import AttentionOptions, decode, empty_plan, prefill
from ._cache import AppendOptions, CacheOptions, GatherOptions, cache_append, cache_gather
from ._call import FORMATS, HALVES, Call, context_for, current_stream, strides_of
from ._cast import Cast, CastOptions, prefill_and_cast
from ._merge import MergeOptions, merge
from ._prepare import Prepared, PrepareOptions, prepare
from ._scan import ScanOptions, scan, selective_scan_fn
from ._select import SelectOptions, TopkOptions, select, topk
from ._vsa import VsaOptions, video_sparse_attn, vsa

__all__ = [
    "FORMATS",
    "HALVES",
    "AppendOptions",
    "AttentionOptions",
    "CacheOptions",
    "Call",
    "Cast",
    "CastOptions",
    "GatherOptions",
    "MergeOptions",
    "PrepareOptions",
    "Prepared",
    "ScanOptions",
    "SelectOptions",
    "TopkOptions",
    "VsaOptions",
    "cache_append",
    "cache_gather",
    "context_for",
    "current_stream",
    "decode",
    "empty_plan",
    "merge",
    "prefill",
    "prefill_and_cast",
    "prepare",
    "scan",
    "select",
    "selective_scan_fn",
    "strides_of",
    "topk",
    "video_sparse_attn",
    "vsa",
]
