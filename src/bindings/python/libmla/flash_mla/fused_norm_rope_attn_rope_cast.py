"""FlashMLA's fused norm, RoPE and attention, which SGLang imports and libmla does not have."""

from typing import NoReturn


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise NotImplementedError(
        "libmla has no fused norm, RoPE and attention; choose an attention back end that calls "
        "flash_mla_with_kvcache and flash_mla_sparse_fwd"
    )


decode = prefill = _refuse
