"""DeepSeek V4.1's attention for one whole request, in float64, with its quantizers."""

import math
from types import SimpleNamespace

import torch

HIDDEN, RANK, HEADS, INDEX_HEADS = 96, 64, 4, 16


def make_weights(ratio):
    """Small and random. A projection is `x @ weight`."""

    def projection(inputs, outputs, gain=1):
        return torch.randn(inputs, outputs) * gain / math.sqrt(inputs)

    def layer():
        return SimpleNamespace(
            q_a=projection(HIDDEN, RANK),
            q_norm=0.5 + torch.rand(RANK),
            q_b=projection(RANK, HEADS * 512, 2),
            kv=projection(HIDDEN, 512),
            kv_norm=0.5 + torch.rand(512),
            index_q=projection(RANK, INDEX_HEADS * 128),
            index_weights=projection(HIDDEN, INDEX_HEADS),
            sinks=4 + torch.randn(HEADS),
        )

    return SimpleNamespace(
        ratio=ratio,
        window=32,
        topk=24,
        block_size=8,
        blocks=6,
        frequencies=1.6e5 ** (-torch.arange(32) / 32),
        value=projection(HIDDEN, 512),
        gate=projection(HIDDEN, 512, 2),
        latent_norm=0.5 + torch.rand(512),
        index_key=projection(512, 128),
        index_norm=0.5 + torch.rand(128),
        layers=[layer(), layer()],
    )


def rms(x, weight):
    return weight * x / (x.square().mean(-1, keepdim=True) + 1e-20).sqrt()


def rope(x, positions, frequencies):
    """Turns the interleaved pairs of the last 64 values of [tokens, ..., width]."""
    angles = (positions[:, None] * frequencies.double()).view(len(x), *[1] * (x.ndim - 2), 32)
    pairs = torch.view_as_complex(x[..., -64:].unflatten(-1, (32, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles))
    return torch.cat([x[..., :-64], turned.flatten(-2)], -1)


def e4m3(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).double()


def e2m1(x):
    spacing = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / spacing).round() * spacing).clamp(-6, 6)


def in_groups(size, choose_scale, code):
    def quantize(x):
        groups = x.unflatten(-1, (-1, size))
        scales = choose_scale(groups.abs().amax(-1, keepdim=True))
        return (code(groups / scales) * scales).flatten(-2)

    return quantize


q8 = in_groups(32, lambda amax: (amax.clamp(min=1e-4) / 448).log2().ceil().exp2(), e4m3)
mx4 = in_groups(32, lambda amax: (amax / 6).clamp(min=2.0**-126).log2().ceil().exp2(), e2m1)
nv4 = in_groups(16, lambda amax: e4m3((amax / 6).clamp(min=2.0**-9)), e2m1)


def as_mask(lists, size):
    """[tokens, size], true where a token's list has the index."""
    return (lists[:, :, None] == torch.arange(size)).any(1)


def best(scores, count):
    top = scores.topk(min(count, scores.shape[1]))
    return top.indices.masked_fill(top.values == -math.inf, -1)


def run(w, x, given_lists, given_blocks):
    """Returns each layer's output and own lists, and the first one's own candidate blocks.

    What follows a choice uses the given one, so that a near-tie cannot change it.
    """
    x, positions, r = x.double(), torch.arange(len(x)), w.ratio
    count = len(x) // r
    values, gates = (
        (x @ weight.double())[: count * r].view(count, r, 512) for weight in (w.value, w.gate)
    )
    latents = rms((values * gates.softmax(1)).sum(1), w.latent_norm)
    firsts = torch.arange(count) * r
    index_keys = mx4(rope(rms(latents @ w.index_key.double(), w.index_norm), firsts, w.frequencies))
    entries = nv4(rope(latents, firsts, w.frequencies))
    seen = (positions + 1) // r
    behind = positions[:, None] - positions
    results, blocks = [], None
    for own, lists in zip(w.layers, given_lists, strict=True):
        latent_q = rms(x @ own.q_a.double(), own.q_norm)
        index_q = mx4(
            rope((latent_q @ own.index_q.double()).view(len(x), -1, 128), positions, w.frequencies)
        )
        scores = torch.einsum(
            "th,ths->ts", x @ own.index_weights.double(), (index_q @ index_keys.T).relu()
        )
        scores = scores.masked_fill(torch.arange(count) >= seen[:, None], -math.inf)
        block_of = torch.arange(count) // w.block_size
        if blocks is None:
            by_block = torch.stack([part.amax(1) for part in scores.split(w.block_size, 1)], 1)
            is_last = torch.arange(by_block.shape[1]) == ((seen - 1) // w.block_size)[:, None]
            blocks = best(by_block.masked_fill(is_last, math.inf), w.blocks)
        else:
            scores = scores.masked_fill(~as_mask(given_blocks, count)[:, block_of], -math.inf)

        keys = torch.cat(
            [q8(rope(rms(x @ own.kv.double(), own.kv_norm), positions, w.frequencies)), entries]
        )
        is_seen = torch.cat([(behind >= 0) & (behind < w.window), as_mask(lists, count)], 1)
        q = rope((latent_q @ own.q_b.double()).view(len(x), -1, 512), positions, w.frequencies)
        weights = (q @ keys.T / math.sqrt(512)).exp() * is_seen[:, None]
        out = weights @ keys / (weights.sum(2) + own.sinks.exp())[..., None]
        results += [rope(out, -positions, w.frequencies), best(scores, w.topk)]
    return *results, blocks
