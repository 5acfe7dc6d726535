"""Attention in float64, and the accuracy limits."""

import math

import torch


def attend(q, k, v, scale=None, causal=False, sink=None, bias=0, softcap=None):
    """q is [queries, heads, d], and k and v [keys, kv_heads, d]. Gives out, LSE and max logits."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = torch.einsum("qhd,khd->qhk", q.double(), k) * (scale or q.shape[-1] ** -0.5)
    logits = (softcap * torch.tanh(logits / softcap) if softcap else logits) + bias
    if causal:
        seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
        logits.masked_fill_(~seen[:, None], -math.inf)
    lse = logits.logsumexp(-1)
    out = torch.einsum("qhk,khd->qhd", logits.softmax(-1).nan_to_num(0), v)
    if sink is not None:
        out *= torch.sigmoid(lse - sink).nan_to_num(0)[..., None]
    return out, lse, torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(-1)


def assert_output(out, wanted, limit=None):
    assert out.shape == wanted.shape
    limit = limit or {torch.bfloat16: 4e-3, torch.float16: 6e-4, torch.float32: 1e-4}[out.dtype]
    assert (out - wanted).norm() <= limit * wanted.norm()


def assert_statistic(found, wanted, empty=-math.inf, limit=1e-4):
    assert found.dtype == torch.float32
    wanted = wanted.masked_fill(wanted == -math.inf, empty)
    torch.testing.assert_close(found.double(), wanted, atol=limit, rtol=limit / 10)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def normal(*shape, dtype=torch.bfloat16):
    """Of a spread that gives logits a standard deviation of about 2."""
    return (torch.randn(shape) * 1.4).to(dtype)
