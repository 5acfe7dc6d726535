"""A gradient that libmla cannot give must never be silently ignored."""

import os

import pytest

torch = pytest.importorskip("torch")
from libmla import flash_mla
from libmla.tensors import cache_append, prefill
from torch.autograd import forward_ad

from reference import ints, normal


def decode(x):
    keys = (x.view(1, 4, 1, 576), ints([[0]]), ints([4]))
    meta = flash_mla.get_mla_metadata()[0]
    return flash_mla.flash_mla_with_kvcache(x.view(1, 1, 4, 576), *keys, 512, meta)[0]


def prefill_with_a_bias(x):
    rows = x.detach()[None, :, None, :64]
    return prefill(rows, k=rows, v=rows, bias=x[None, :, None, :4])[0]


def prefill_to_float32(x):
    rows = x[None, :, None, :64]
    return prefill(rows, k=rows, v=rows, out_dtype=torch.float32)[0]


def append(x):
    cache = torch.zeros(1, 4, 1, 576, dtype=x.dtype)
    cache_append(cache, x[:, None], ints([0, 1, 2, 3]))
    return cache


@pytest.mark.parametrize("call", [decode, prefill_with_a_bias, prefill_to_float32, append])
def test_an_input_that_requires_a_gradient_raises(device, call):
    x = normal(4, 576)
    expected = call(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="requires a gradient"):
        call(forward_ad.make_dual(x, x))
    x.requires_grad_()
    with pytest.raises(NotImplementedError, match="requires a gradient"):
        call(x)
    with torch.no_grad():
        assert torch.equal(call(x), expected)


@pytest.mark.filterwarnings("ignore")
def test_a_forked_worker_gets_the_same_result():
    x = normal(4, 576)
    expected = decode(x)
    child = os.fork()
    if child == 0:
        os._exit(0 if torch.equal(decode(x), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0
