"""What SGLang's wheel lacks to run on a CPU. None of it concerns attention."""

import functools
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

import probes
import torch
from transformers.utils import is_torchvision_available

ABSENT = ("sgl_kernel", "torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess")


class Absent(ModuleType):
    """A package from which anything can be imported, and nothing called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Absent(f"{self.__name__}.{name}")


class Finder(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        return ModuleSpec(name, self, is_package=True) if name.startswith(ABSENT) else None

    def create_module(self, spec):
        return Absent(spec.name)

    def exec_module(self, module):
        pass


def hadamard_transform(x, scale):
    matrix = functools.reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 7)
    return (x.float() @ matrix * scale).to(x.dtype)


def keeping_shapes(rotate):
    """SGLang's RoPE for the CPU needs an axis of heads, which the indexer's keys lack."""

    def run(rope, positions, q, k, *rest):
        rotated = rotate(rope, positions, q, k.view(len(k), -1, k.shape[-1]), *rest)
        return rotated[0].view_as(q), rotated[1].view_as(k)

    return run


def install():
    # The settings of a sparse model are chosen for a GPU.
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    rotation = sys.modules["sglang.kernels.ops.quantization.hadamard"] = ModuleType("hadamard")
    rotation.hadamard_transform = hadamard_transform
    # transformers remembers this answer, so it never takes the stand-in for torchvision.
    is_torchvision_available()
    sys.meta_path.insert(0, Finder())
    from sglang.srt.layers.rotary_embedding.rope_variant import (
        DeepseekScalingRotaryEmbedding as Rope,
    )

    Rope.forward_native = keeping_shapes(Rope.forward_native)
    probes.install()
