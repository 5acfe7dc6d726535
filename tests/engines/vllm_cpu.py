"""What vLLM's CUDA wheel lacks to run on a CPU. None of it concerns attention."""


def find():
    return "vllm_cpu_platform.Platform"
