"""flash_mla_sparse_fwd, and flash_attn_varlen_func with its packed forms."""

import math
from itertools import accumulate

import pytest

torch = pytest.importorskip("torch")
from libmla import flash_mla

from reference import assert_output, assert_statistic, attend, ints, normal


@pytest.mark.parametrize(("heads", "kv_heads", "rows"), [(64, 1, 90), (6, 2, 90), (3, 1, 0)])
def test_sparse(device, heads, kv_heads, rows):
    q, kv, sink = normal(4, heads, 576), normal(rows, kv_heads, 576), torch.randn(heads) * 4
    indices = torch.randint(-9, 99, (4, kv_heads, 77), dtype=torch.int32)
    lengths = ints([77, 0, 1, 65])
    results = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.05, 512, sink, lengths)
    for token in range(4):
        for head, own in enumerate(torch.arange(heads).chunk(kv_heads)):
            listed = indices[token, head, : lengths[token]]
            keys = kv[listed[(listed >= 0) & (listed < rows)], head, None]
            wanted = attend(q[token, None, own], keys, keys[..., :512], 0.05, sink=sink[own])
            out, max_logits, lse = (each[token, None, own] for each in results)
            assert_output(out, wanted[0])
            assert_statistic(lse, wanted[1], math.inf)
            assert_statistic(max_logits, wanted[2])


def offsets(lengths):
    return ints([0, *accumulate(lengths)])


def check(result, q, k, v, q_lens, kv_lens, **options):
    by_query = [each.split(q_lens) for each in (*result, q)]
    for out, lse, *inputs in zip(*by_query, k.split(kv_lens), v.split(kv_lens), strict=True):
        wanted = attend(*inputs, **options)
        assert_output(out, wanted[0])
        assert_statistic(lse, wanted[1])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kv_lens", [[140, 3, 2, 0], [0] * 4])
@pytest.mark.parametrize(
    ("d_qk", "d_v", "dtype"), [(192, 128, torch.bfloat16), (72, 40, torch.float16)]
)
def test_varlen(device, d_qk, d_v, dtype, kv_lens, causal):
    q_lens = [70, 0, 5, 2]
    q, kv = (
        normal(sum(q_lens), 4, d_qk, dtype=dtype),
        normal(sum(kv_lens), 2, d_qk + d_v, dtype=dtype),
    )
    k, v = (part.contiguous() for part in kv.split([d_qk, d_v], -1))
    lengths = (offsets(q_lens), offsets(kv_lens), 70, 140)
    for result in (
        flash_mla.flash_attn_varlen_func(q, k, v, *lengths, softmax_scale=0.1, causal=causal),
        flash_mla.flash_attn_varlen_kvpacked_func(q, kv, *lengths, d_qk, 0.0, 0.1, causal),
    ):
        check(result, q, k, v, q_lens, kv_lens, scale=0.1, causal=causal)


def test_all_three_packed(device):
    lengths, qkv = [66, 9], normal(75, 3, 512)
    result = flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets(lengths), 66, 192, causal=True)
    check(result, *qkv.split(192, -1), lengths, lengths, causal=True)
    with pytest.raises(ValueError, match="dropout_p is 0"):
        flash_mla.flash_attn_varlen_qkvpacked_func(qkv, offsets(lengths), 66, 192, 0.1)
