"""Multi-head Latent Attention: a thin, typed layer over libmla's C API, whose manual is mla.h.

Device memory and streams are plain integers here. `libmla.flash_mla` and `libmla.tensors` take
PyTorch's tensors instead, and only they need PyTorch.
"""

from . import _abi
from ._abi import *
from ._context import Context, Needs, build_info, device_count
from ._library import Error

__version__ = (build_info().version or b"").decode()
__all__ = ["Context", "Error", "Needs", "build_info", "device_count"]
__all__ += _abi.__all__
