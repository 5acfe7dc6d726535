"""libmla in vLLM: `--attention-backend LIBMLA`, or `LIBMLA_SPARSE` for a model with an indexer.

vLLM calls `register` in each of its processes. Neither libmla nor the back ends are imported unless
one of the two is chosen.
"""

from __future__ import annotations

import logging
from typing import Any

from .. import refuse, require_version

DENSE, SPARSE = "LIBMLA", "LIBMLA_SPARSE"
SELECT_OPERATOR = "libmla_select"

# vLLM's CUDA and ROCm classes for these models call their own indexer and back end directly, so the
# plug-in has it use the portable ones.
_SPARSE_MODELS = {
    "DeepseekV32ForCausalLM": f"{__name__}.models:DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": f"{__name__}.models:GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": f"{__name__}.models:DeepSeekMTP",
}
_V4_MODELS = {
    "DeepseekV4ForCausalLM": f"{__name__}.v4:DeepseekV4ForCausalLM",
    "DeepSeekV4MTPModel": f"{__name__}.v4:DeepSeekV4MTP",
}


def is_chosen(backend: Any) -> bool:
    return getattr(backend, "name", None) in (DENSE, SPARSE)


def _v4_settings(config: Any) -> dict[str, bool]:
    from vllm.platforms import current_platform

    speculation = config.speculative_config
    return {
        "V4 on this platform": not (current_platform.is_cuda() or current_platform.is_cpu()),
        "V4 with decode context parallelism": config.parallel_config.decode_context_parallel_size
        > 1,
        "V4 with DSpark": speculation is not None and speculation.use_dspark(),
    }


def _configure(config: Any) -> None:
    """Refuses what the back ends cannot do, before any weights are loaded."""
    model, parallel = config.model_config, config.parallel_config
    name = config.attention_config.backend.name
    is_sparse = hasattr(model.hf_text_config, "index_topk")
    if is_sparse != (name == SPARSE):
        raise ValueError(
            f"this model has {'an' if is_sparse else 'no'} indexer, so it needs "
            f"--attention-backend {SPARSE if is_sparse else DENSE}, and not {name}"
        )
    settings = {
        "a model without MLA": not model.use_mla,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "FP8 prefill queries": config.attention_config.use_prefill_query_quantization,
    }
    classes = _V4_MODELS if model.architecture in _V4_MODELS else _SPARSE_MODELS
    if is_sparse:
        settings[f"the sparse model {model.architecture}"] = model.architecture not in classes
    if classes is _V4_MODELS:
        settings |= _v4_settings(config)
    refuse("vLLM", settings)
    if is_sparse:
        for each in (model, getattr(config.speculative_config, "draft_model_config", None)):
            if each is not None:
                each.model_class_overrides = {**classes, **each.model_class_overrides}
        # A piecewise graph must leave out the operators that read a step's metadata.
        operators = type(config.compilation_config)._attention_ops
        if f"vllm::{SELECT_OPERATOR}" not in operators:
            operators.append(f"vllm::{SELECT_OPERATOR}")


def _restore(names: Any, name: str) -> Any:
    register()
    return names[name]


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    try:
        require_version("vllm", "0.36")
    except RuntimeError as error:
        # Another release must still start with its own back ends.
        logging.getLogger("vllm").warning("%s and %s are not available: %s", DENSE, SPARSE, error)
        return
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.mla.prefill.registry import (
        MLAPrefillBackendEnum,
        register_mla_prefill_backend,
    )
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if DENSE in AttentionBackendEnum.__members__:
        return
    register_backend(DENSE, f"{__name__}.dense.Backend")
    register_backend(SPARSE, f"{__name__}.sparse.Backend")
    register_mla_prefill_backend(DENSE, f"{__name__}.prefill.PrefillBackend")
    # A spawned process unpickles the settings, with these names in them, before it loads plug-ins.
    for member in (
        AttentionBackendEnum[DENSE],
        AttentionBackendEnum[SPARSE],
        MLAPrefillBackendEnum[DENSE],
    ):
        member.__reduce_ex__ = lambda _, member=member: (_restore, (type(member), member.name))

    # vLLM has no hook for a plug-in to see its settings, so this goes in front of the platform's.
    platform = type(current_platform)
    check_config, find_backend = platform.check_and_update_config, platform.get_attn_backend_cls

    def check_and_update_config(config: Any) -> None:
        if is_chosen(config.attention_config.backend) and config.model_config is not None:
            _configure(config)
        check_config(config)

    # The CPU platform ignores the back end that a user chose.
    def get_attn_backend_cls(backend: Any, attn_selector_config: Any, **options: Any) -> Any:
        if not is_chosen(backend):
            return find_backend(backend, attn_selector_config=attn_selector_config, **options)
        settings = attn_selector_config._asdict()
        reasons = backend.get_class().validate_configuration(device_capability=None, **settings)
        if reasons:
            raise ValueError(f"{backend.name} is not valid for this configuration: {reasons}")
        return backend.get_path()

    platform.check_and_update_config = staticmethod(check_and_update_config)
    if current_platform.is_cpu():
        platform.get_attn_backend_cls = staticmethod(get_attn_backend_cls)
