"""Makes `flash_mla` and its modules other names for those of libmla.flash_mla."""

import sys
from importlib import import_module

for _module in ("", ".flash_mla_interface", ".fused_norm_rope_attn_rope_cast"):
    sys.modules[f"flash_mla{_module}"] = import_module(f"libmla.flash_mla{_module}")
