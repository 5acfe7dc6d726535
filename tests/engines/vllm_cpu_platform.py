"""vLLM's CPU platform, without its compiled extension."""

import torch
from vllm.platforms.cpu import CpuPlatform

# With AMX, vLLM would pack weights for its own kernels.
torch.cpu._is_amx_tile_supported = lambda: False


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )

    @classmethod
    def check_and_update_config(cls, config):
        # The CPU platform turns these off for its own MLA kernels, and the GPU platforms do not.
        scheduler, cache = config.scheduler_config, config.cache_config
        chunking = (scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens)
        paging = (cache.enable_prefix_caching, cache.block_size)
        super().check_and_update_config(config)
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = chunking
        cache.enable_prefix_caching, cache.block_size = paging
        config.parallel_config.worker_cls = "vllm_cpu_worker.Worker"
        config.compilation_config.custom_ops = ["none"]
