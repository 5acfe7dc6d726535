"""The drop-in's fused norm, RoPE, attention and cast, from one projection through the next."""

import pytest

torch = pytest.importorskip("torch")
from libmla import tensors
from libmla.flash_mla import fused_norm_rope_attn_rope_cast as fused
from v41_reference import rope

from reference import assert_statistic, attend, ints, normal

TOKENS, HEADS, GROUP, KEYS, RANK = 5, 16, 8, 64, 128


def quantized(*shape):
    """Random e4m3 codes, and for each 32 an e8m0 scale, in DeepGEMM's layout."""
    scales = torch.randint(121, 124, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8)
    return normal(*shape).to(torch.float8_e4m3fn), scales.view(torch.int32).mT.contiguous().mT


def dequantized(codes, words):
    scales = (words.flatten().view(torch.uint8).view(*words.shape[:-1], -1) - 127.0).exp2()
    return codes.double() * scales.repeat_interleave(32, -1)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("is_decode", [False, True])
def test_permuted_weights_give_the_plain_result(device, is_decode, has_norm):
    frequencies, positions = 1e4 ** (-torch.arange(32) / 32), ints([0, 7, 3, 40, 99])
    angles = torch.arange(100)[:, None] * frequencies
    steps = (
        has_norm,
        1e-4,
        positions,
        False,
        64,
        torch.cat([angles.cos(), angles.sin()], 1),
        HEADS // GROUP,
        32,
        True,
        True,
        True,
    )
    q_weight, out_weight = quantized(HEADS * 512, RANK), quantized(HEADS // GROUP, 6, GROUP * 512)
    x, sinks, lengths = normal(TOKENS, RANK).double() * 2, torch.randn(HEADS), ints([9, 0, 3, 9, 1])
    lists, keys = torch.rand(TOKENS, KEYS).argsort()[:, :9].int(), normal(KEYS, 1, 512)

    def project(weight):
        return (x @ dequantized(*weight).T).view(TOKENS, HEADS, 512).bfloat16()

    q = project(fused.permute_q_b_proj(q_weight, HEADS, 512))
    # Value d of head h is at 16 * HEADS * (d // 16) + 16 * h + d % 16.
    assert torch.equal(q.flatten(1)[:, 16 * HEADS * 2 + 16 * 3 + 5], project(q_weight)[:, 3, 37])
    if is_decode:
        cache = torch.zeros(4, 16, 1, 528, dtype=torch.uint8)
        tensors.cache_append(cache, keys, torch.arange(KEYS))
        keys = tensors.cache_gather(cache, ints([[0, 1, 2, 3]]), ints([0, KEYS]), KEYS)
        second = {
            "extra_k_cache": cache,
            "extra_indices_in_kvcache": lists[:, 4:],
            "extra_topk_length": (lengths - 4).clamp(min=0),
        }
        codes, words, lse = fused.decode(
            *steps, q, cache, lists[:, :4], 0.04, 512, sinks, lengths.clamp(max=4), **second
        )
    else:
        codes, words, _, lse = fused.prefill(
            *steps, q, keys, lists[:, None], 0.04, 512, sinks, lengths
        )
    assert words.shape == (TOKENS, 2, 32) and words.stride() == (1, 32 * 8, 8)

    q = project(q_weight).double()
    q = rope(
        q / (q.square().mean(-1, keepdim=True) + 1e-4).sqrt() if has_norm else q,
        positions,
        frequencies,
    )
    rows = [keys[own[:length].long()] for own, length in zip(lists, lengths, strict=True)]
    results = [attend(own[None], k, k, 0.04, sink=sinks) for own, k in zip(q, rows, strict=True)]
    out, wanted_lse, _ = map(torch.cat, zip(*results, strict=True))
    assert_statistic(lse, wanted_lse, empty=torch.inf, limit=3e-2)
    out = rope(out, -positions, frequencies).view(TOKENS, -1, GROUP * 512)
    wanted = torch.einsum("tgd,grd->tgr", out, dequantized(*out_weight))
    permuted = dequantized(*fused.permute_wv_proj(out_weight, GROUP, 512))
    found = torch.einsum("tgd,grd->tgr", dequantized(codes, words), permuted)
    assert (found - wanted).norm() <= 4e-2 * wanted.norm()
    # Value d of a group's head h is at 32 * (GROUP * (d // 32) + h) + d % 32.
    torch.testing.assert_close(
        dequantized(codes, words)[..., 32 * (GROUP * 2 + 3) + 5],
        out[..., 3 * 512 + 69],
        rtol=0.08,
        atol=0.02,
    )


def test_a_setting_that_it_lacks_is_named():
    steps = (False, 1e-6, ints([0]), False, 64, torch.zeros(1, 64), 1, 128, True, True, True)
    with pytest.raises(ValueError, match="num_per_channels is 128; it must be 32"):
        fused.prefill(*steps, normal(1, 8, 512), normal(1, 1, 512), ints([[[0]]]), 1.0)
