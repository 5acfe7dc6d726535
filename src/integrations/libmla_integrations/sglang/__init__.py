"""libmla in SGLang: `--attention-backend libmla`, for dense and sparse MLA models.

SGLang calls `register` in each of its processes. Neither libmla nor the back end is imported unless
it is chosen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import refuse, require_version

NAME = "libmla"


def _create_backend(runner: Any) -> Any:
    require_version("sglang", "1.0")
    from .backend import Backend

    return Backend(runner)


def _resolve_settings(server_args: Any, resolve_as_usual: Callable[[Any], None]) -> None:
    """Refuses what the back end cannot do, before any weights are loaded."""
    from sglang.srt.arg_groups import model_override_base as settings
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.model_executor.cuda_graph_config import Backend, Phase, with_phase

    resolve_as_usual(server_args)
    resolved = settings.resolved_view(server_args)
    backends = set(settings.attention_backends_of(resolved))
    if NAME not in backends:
        return
    require_version("sglang", "1.0")
    model = settings.model_config_of(server_args)
    layer = model.hf_text_config
    refuse(
        "SGLang",
        {
            "a model without MLA": model.attention_arch.name != "MLA",
            "different back ends for prefill and decode": len(backends) > 1,
            "--speculative-algorithm": resolved.speculative_algorithm,
            "--dcp-size": resolved.dcp_size > 1,
            "--enable-prefill-cp": resolved.enable_prefill_cp,
            "--enable-unified-memory": resolved.enable_unified_memory,
            "--enable-hisparse": resolved.enable_hisparse,
            "an FP4 cache": "fp4" in resolved.kv_cache_dtype,
            "pooled index keys": getattr(layer, "index_kpool", 1) > 1,
            "forced index keys": getattr(layer, "index_init_tokens", 0)
            or getattr(layer, "index_local_tokens", 0),
        },
    )
    # A prefill graph would capture the lengths of one batch.
    graphs = with_phase(resolved.cuda_graph_config, Phase.PREFILL, backend=Backend.DISABLED)
    declare_resolution(server_args, NAME, cuda_graph_config=graphs)


def register() -> None:
    """The entry point in `sglang.srt.plugins`."""
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(_create_backend)

    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    # This step runs once the attention back ends and the graphs have been chosen.
    step = "disable_prefill_cuda_graph_for_deepseek_trtllm_mla"
    register_resolution_hook(step)(_resolve_settings)
