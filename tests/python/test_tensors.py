"""Attention, merging and caches through libmla.tensors, against float64."""

import math

import pytest

torch = pytest.importorskip("torch")
from libmla import tensors

from reference import assert_output, assert_statistic, attend, ints, normal

KV_LENS, Q_LENS, PAGE = [70, 9, 130], [3, 0, 5], 16


class Paged:
    """Three ragged requests over a cache with no axis of KV heads."""

    def __init__(self):
        self.q, self.cache = normal(sum(Q_LENS), 4, 576), normal(27, PAGE, 576)
        self.table = torch.randperm(27, dtype=torch.int32).view(3, 9)
        self.lengths = {"q_offsets": ints([0, 3, 3, 8]), "kv_lens": ints(KV_LENS)}

    def keys(self, request):
        return self.cache[self.table[request]].flatten(0, 1)[: KV_LENS[request], None]

    def run(self, call=tensors.decode, **options):
        return call(self.q, self.cache, **{"page_table": self.table, **self.lengths, **options})

    def check(self, result, seen=lambda request, i, j: j >= 0, bias=None, **options):
        """`seen` takes the positions of the queries and of the keys."""
        parts = (x.split(Q_LENS) for x in (self.q, *result))
        for request, (q, out, lse) in enumerate(zip(*parts, strict=True)):
            keys = self.keys(request)
            j = torch.arange(len(keys))
            mask = seen(request, j[len(j) - len(q) :, None], j).expand(len(q), -1)
            added = torch.where(mask, 0, -math.inf)[:, None]
            if bias is not None:
                added = added + bias[request, : len(q), :, : len(j)]
            wanted = attend(q, keys, keys[..., :512], bias=added, **options)
            assert_output(out, wanted[0])
            assert_statistic(lse, wanted[1])


@pytest.mark.parametrize("call", [tensors.decode, tensors.prefill])
@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"causal": True}, lambda r, i, j: j <= i),
        ({"causal": True, "top_left": True}, lambda r, i, j: j <= i - KV_LENS[r] + Q_LENS[r]),
        ({"causal": True, "window_left": 20}, lambda r, i, j: (j <= i) & (j >= i - 20)),
        ({"window_right": 1}, lambda r, i, j: j <= i + 1),
        ({"batch_invariant": True}, lambda r, i, j: j >= 0),
    ],
    ids=["causal", "top_left", "causal_window", "window", "invariant"],
)
def test_masks(device, call, options, seen):
    case = Paged()
    case.check(case.run(call, **options), seen)


def test_tree_mask_bias_and_sinks(device):
    case, sinks = Paged(), torch.randn(4)
    # Each query sees the first of its request's own keys, and itself.
    words = torch.tensor([1 | 1 << t for count in Q_LENS for t in range(count)])
    case.check(case.run(tree_mask=words), lambda r, i, j: (j == i) | (j <= KV_LENS[r] - Q_LENS[r]))
    bias = torch.randn(1, 5, 1, 130).expand(3, -1, 4, -1)
    case.check(case.run(bias=bias, sinks=sinks), bias=bias, sink=sinks)


def test_flat_page_table_split_buffers_and_given_results(device):
    case = Paged()
    out, lse, top = normal(8, 6, 512)[:, 1:5], torch.empty(4, 8).T, torch.empty(8, 4)
    result = tensors.decode(
        case.q[..., :512].contiguous(),
        case.cache[..., :512].contiguous(),
        q_rope=case.q[..., 512:].contiguous(),
        cache_rope=case.cache[..., 512:].contiguous(),
        page_table=case.table.flatten(),
        page_offsets=ints([0, 9, 18, 27]),
        out=out,
        lse=lse,
        max_logits=top,
        **case.lengths,
    )
    assert result[0] is out
    assert result[1] is lse
    case.check(result)
    assert_statistic(top[:3], attend(case.q[:3], case.keys(0), case.keys(0))[2])


def test_a_shared_prefix_and_a_plan(device):
    case, plan = Paged(), tensors.empty_plan(torch.device(device))
    case.table[1:, 0] = case.table[0, 0]
    prefix = {"prefix_offsets": ints([0, 3]), "prefix_lens": ints([9])}
    case.check(case.run(new_plan=plan, **prefix))
    case.check(case.run(plan=plan, **prefix))


@pytest.mark.parametrize("stack", [list, torch.stack])
def test_ranks_of_a_partition_merge_into_the_whole(device, stack):
    case, parts = Paged(), []
    for rank in range(2):
        lengths = [((torch.arange(n) // PAGE) % 2 == rank).sum() for n in KV_LENS]
        options = {"page_table": case.table[:, rank::2], "kv_lens": torch.stack(lengths).int()}
        options.update(partition_ranks=2, partition_rank=rank, partition_run=PAGE)
        parts.append(case.run(total_lens=ints(KV_LENS), causal=True, **options))
    outs, lses = zip(*parts, strict=True)
    out, lse = tensors.merge(stack(outs), stack(lses))
    case.check((out, lse), lambda r, i, j: j <= i)
    tensors.merge(outs, lses, out=outs[0], lse=lses[0])
    assert torch.equal(outs[0], out)


@pytest.mark.parametrize("call", [tensors.decode, tensors.prefill])
def test_selected_positions_go_straight_into_attention(device, call):
    case = Paged()
    index_cache, index_q, weights = normal(27, PAGE, 128), normal(8, 16, 128), torch.randn(8, 16)
    scores, options = torch.zeros(8, 130), {"page_table": case.table, **case.lengths}
    lists, counts = tensors.select(
        index_q, weights, index_cache, 69, causal=True, by_position=True, scores=scores, **options
    )
    assert counts.tolist() == [68, 69, 69, 69, 69, 69, 69, 69]
    keys = index_cache[case.table[2]].flatten(0, 1)[:130].double()
    wanted = weights[7].double() @ (index_q[7].double() @ keys.T).relu()
    assert lists[7].tolist() == sorted(wanted.topk(69).indices.tolist())
    assert torch.equal(tensors.topk(scores[7:], 69)[0][0], lists[7])

    counts[3] = 5
    chosen = torch.zeros(8, 130, dtype=torch.bool)
    for token, count in enumerate(counts.tolist()):
        chosen[token, lists[token, :count]] = True
    result = case.run(call, indices=lists, topk_lengths=counts, by_position=True)
    case.check(result, lambda r, i, j: chosen.split(Q_LENS)[r][:, : KV_LENS[r]])


def test_padded_keys_with_a_shared_rope_part_and_block_lists(device):
    q, k, v, rope = (
        normal(2, 100, 3, 192),
        *(normal(2, 150, *n) for n in [(3, 128)] * 2 + [(1, 64)]),
    )
    whole = torch.cat([k, rope.expand(-1, -1, 3, -1)], -1)
    keys = {"k": k, "k_rope": rope, "v": v}
    out, _ = tensors.prefill(q, kv_starts=ints([0, 30]), kv_lens=ints([150, 80]), **keys)
    assert_output(out[1], attend(q[1], whole[1, 30:110], v[1, 30:110])[0])

    blocks = {"block_indices": ints([1, 0]).expand(2, 3, 2, 2), "block_sizes": ints([64, 50, 22])}
    out, _ = tensors.prefill(q, block_counts=ints([1]).expand(2, 3, 2), **blocks, **keys)
    assert_output(out[0], attend(q[0], whole[0, 64:114], v[0, 64:114])[0])


def test_bytes_that_could_be_q8_0_are_e4m3_unless_named(device):
    cache, table = torch.zeros(1, 4, 136, dtype=torch.uint8), ints([[0]])
    widths = [
        tensors.cache_gather(cache, table, ints([0, 2]), 2, cache_format=name).shape[-1]
        for name in (None, "q8_0")
    ]
    assert widths == [136, 128]


def test_float32_queries_over_q8_0_with_a_softcap(device):
    paged = Paged()
    cache = torch.zeros(27, PAGE, 612, dtype=torch.uint8)
    tensors.cache_append(cache, paged.cache.flatten(0, 1), torch.arange(27 * PAGE))
    scales, codes = cache.view(27, PAGE, 18, 34).split([2, 32], -1)
    keys = (scales.contiguous().view(torch.float16).double() * codes.view(torch.int8)).flatten(2)
    assert_output(keys, paged.cache.double(), 0.01)
    paged.q, paged.cache = normal(*paged.q.shape, dtype=torch.float32), cache
    result = paged.run(softcap=3.0)
    assert result[0].dtype == torch.float32
    paged.cache = keys
    paged.check(result, softcap=3.0)


@pytest.mark.parametrize(
    ("row", "width", "name"),
    [
        (576, 576, None),
        (656, 576, None),
        (656, 512, "fp8_528_f32"),
        (528, 512, "fp8_528_split"),
        (288, 512, "fp4_288_split"),
        (132, 128, "fp8_132_shuffled"),
        (132, 128, "fp8_132_mx"),
    ],
)
def test_a_cache_of_bytes_gives_back_what_was_appended(device, row, width, name):
    keys = torch.randint(-2, 3, (40, width)).bfloat16()
    keys[:, ::16] = 6
    cache = torch.zeros(3, PAGE, row, dtype=torch.uint8)
    tensors.cache_append(cache, keys, torch.arange(40), cache_format=name)
    table, offsets = ints([[0, 1, 2]]), ints([0, 35])
    found = tensors.cache_gather(cache, table, offsets, 35, starts=ints([5]), cache_format=name)
    assert torch.equal(found, keys[5:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_append_turns_keys_as_engines_hold_them(device, dtype):
    latent, rope, positions = normal(5, 512), normal(5, 64), torch.tensor([3, 0, 9, 9, 1])
    angles = torch.randn(10, 32)
    table, cache = torch.cat([angles.cos(), angles.sin()], 1).to(dtype), normal(1, 8, 576)
    turning = {"positions": positions, "cos_sin": table, "rope_halves": True}
    tensors.cache_append(
        cache, latent, torch.arange(5), torch.tensor(3.0), keys_rope=rope, **turning
    )
    (cos, sin), (x, y) = table[positions].double().chunk(2, 1), rope.double().chunk(2, 1)
    assert torch.equal(cache[0, :5, :512], latent)
    assert_output(cache[0, :5, 512:], torch.cat([x * cos - y * sin, y * cos + x * sin], 1))


def test_vsa_and_scan_take_their_options(device):
    q, k, v = (normal(1, 2, 128, 64).transpose(1, 2) for _ in range(3))
    blocks = torch.empty(1, 2, 2, 2, dtype=torch.int32)
    out = tensors.vsa(q, k, v, 2, gate=torch.zeros_like(q), kv_sizes=ints([64, 9]), blocks=blocks)
    assert blocks.unique().tolist() == [0, 1]
    assert_output(out[0], attend(q[0], k[0, :73], v[0, :73])[0])

    u, delta, b, c, state = (torch.randn(2, *n) for n in [(6, 1)] * 2 + [(4, 1)] * 2 + [(6, 4)])
    a, before = -torch.rand(6, 4), state.clone()
    out = tensors.scan(u, delta, a, b, c, softplus=True, initial_state=state, final_state=state)
    dt = torch.nn.functional.softplus(delta)
    torch.testing.assert_close(state, (dt * a).exp() * before + dt * u * b.mT)
    torch.testing.assert_close(out, state @ c)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        (lambda: {"softmax_scale": torch.ones(1)}, TypeError, "softmax_scale is a Tensor"),
        (lambda: {"softmax_scale": 0}, ValueError, "softmax_scale is 0"),
        (lambda: {"kv_lens": None}, TypeError, "kv_lens is a NoneType"),
        (lambda: {"topk_lengths": ints([1])}, ValueError, "indices is None"),
        (lambda: {"cache_format": "fp8_656"}, ValueError, "can hold 576 in bf16"),
        (lambda: {"out": normal(8, 4, 512, 2)[..., 0]}, ValueError, "out has the strides"),
        (lambda: {"rounding": "up"}, ValueError, "rounding is 'up'"),
    ],
)
def test_bad_options_are_named(device, options, error, message):
    with pytest.raises(error, match=message):
        Paged().run(**options())
