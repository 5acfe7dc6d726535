"""flash_mla_with_kvcache and its variants."""

import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

torch = pytest.importorskip("torch")
from libmla import Error, flash_mla
from libmla.tensors import cache_append

from reference import assert_output, assert_statistic, attend, ints, normal


class Batch:
    def __init__(
        self,
        lengths=(150, 0, 1),
        q_len=2,
        heads=16,
        kv_heads=1,
        page=64,
        d=(576, 512),
        dtype=torch.bfloat16,
    ):
        pages = max(lengths) // page + 1
        self.q = normal(len(lengths), q_len, heads, d[0], dtype=dtype)
        self.cache = normal(len(lengths) * pages, page, kv_heads, d[0], dtype=dtype)
        self.table = torch.randperm(len(self.cache), dtype=torch.int32).view(-1, pages)
        self.lengths, self.d_v = ints(lengths), d[1]
        self.meta, self.splits = flash_mla.get_mla_metadata()

    def rest(self):
        return self.cache, self.table, self.lengths, self.d_v, self.meta, self.splits

    def decode(self, **options):
        return flash_mla.flash_mla_with_kvcache(self.q, *self.rest(), **options)

    def check(self, result, q_scale=1, k_scale=1, limit=None, **options):
        out, lse = result
        assert lse.shape == (len(self.q), self.q.shape[2], self.q.shape[1])
        for request, length in enumerate(self.lengths.tolist()):
            a, b = (torch.as_tensor(x).expand(len(self.q))[request] for x in (q_scale, k_scale))
            keys = self.cache.double()[self.table[request]].flatten(0, 1)[:length] * b
            wanted = attend(self.q[request].double() * a, keys, keys[..., : self.d_v], **options)
            assert_output(out[request], wanted[0], limit)
            assert_statistic(lse[request].T, wanted[1], math.inf, limit * 10 if limit else 1e-4)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"dtype": torch.float16},
        {"heads": 9, "kv_heads": 3, "page": 7},
        {"d": (288, 256), "page": 1},
        {"heads": 128, "q_len": 1},
    ],
    ids=str,
)
def test_dense(device, shape, causal):
    batch = Batch(**shape)
    batch.check(batch.decode(softmax_scale=0.05, causal=causal), scale=0.05, causal=causal)


def test_a_plan_of_the_old_form_serves_other_lengths_and_shapes(device):
    meta, splits = flash_mla.get_mla_metadata(ints([900, 5]), 16, 1, num_heads_q=16, topk=None)
    for batch in (Batch((900, 5)), Batch((5, 900)), Batch(heads=64)):
        batch.meta, batch.splits = meta, splits
        batch.check(batch.decode())


def test_options_that_are_tensors_are_read_at_each_call(device):
    batch, scale, causal = Batch(), torch.tensor(0.05), torch.tensor(False)
    for _ in range(2):
        result = batch.decode(softmax_scale=scale, causal=causal)
        batch.check(result, scale=scale.item(), causal=causal.item())
        scale.mul_(2)
        causal.logical_not_()


def test_streams_or_threads_share_a_plan_from_its_first_call(device):
    """One of them has other shapes, for which a plan is made again."""
    batches = [Batch((700,) * size, q_len=1, heads=64) for size in (3, 3, 2)]
    expected = [batch.decode()[0] for batch in batches]
    metas = [flash_mla.get_mla_metadata()[0] for _ in range(200 if device == "cuda" else 5)]
    if device == "cuda":
        torch.cuda.synchronize()

    def count_wrong(batch, wanted):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            outs = [batch.decode()[0] for batch.meta in metas for _ in range(8)]
            return sum(not torch.equal(out, wanted) for out in outs)

    with ThreadPoolExecutor(len(batches)) as pool:
        assert list(pool.map(count_wrong, batches, expected)) == [0, 0, 0]


def test_fp8_products_are_used_only_when_named(device):
    batch = Batch((4096,) * (100 if device == "cuda" else 1), q_len=1, heads=128)
    batch.q, batch.cache = (x.to(torch.float8_e4m3fn) for x in (batch.q, batch.cache))
    call = flash_mla.flash_mla_with_kvcache_fp8
    exact, fast = call(batch.q, *batch.rest()), call(batch.q, *batch.rest(), fp8_products=True)
    batch.lengths = batch.lengths[:1]
    batch.q = batch.q[:1]
    batch.check([x[:1] for x in exact])
    batch.check([x[:1] for x in fast], limit=1e-2)
    is_hopper = device == "cuda" and torch.cuda.get_device_capability() == (9, 0)
    assert not is_hopper or not torch.equal(exact[1], fast[1])


def test_tensors_of_the_same_layout_are_not_mistaken_for_earlier_ones(device):
    batches = [Batch(), Batch(), Batch((150, 99, 7))]
    for batch, result in [(batch, batch.decode()) for batch in batches]:
        batch.check(result)


def test_views_of_any_strides(device):
    batch = Batch()
    batch.cache = normal(len(batch.cache), 2, 65, 1, 640)[:, 1, :64, :, :576]
    batch.table = batch.table[:1].expand(3, -1)
    batch.lengths = ints([150, 0, 70, 0, 9, 0])[::2]
    for batch.q in (
        normal(3, 16, 2, 576).transpose(1, 2),
        normal(1, 2, 16, 576).expand(3, -1, -1, -1),
        normal(3, 2, 16, 576, 2)[..., 0],
    ):
        batch.check(batch.decode())


def test_nothing_to_do(device):
    for empty in (Batch(q_len=0), Batch(heads=0)):
        assert empty.decode()[0].shape == (*empty.q.shape[:3], 512)
    batch = Batch((0, 0))
    batch.cache, batch.table = batch.cache[:0], batch.table[:, :0]
    batch.check(batch.decode())


@pytest.mark.parametrize(
    ("d_qk", "row"), [(576, 656), (512, 584), (512, 528), (512, 288), (576, None)]
)
def test_sparse_with_lengths_sinks_and_an_extra_cache(device, d_qk, row):
    # The second call has the first one's layout, whose tensors are kept so that it has others.
    kept = check_sparse(d_qk, row)
    check_sparse(d_qk, row)
    del kept


def check_sparse(d_qk, row):
    def source(page, topk):
        # Every format holds these exactly, since 6 sets each group's scale.
        keys = torch.randint(-2, 3, (4 * page, 1, d_qk)).bfloat16()
        keys[..., ::16] = 6
        cache = torch.empty(4, page + 3, 1, row or d_qk, dtype=torch.uint8 if row else keys.dtype)[
            :, :page
        ]
        cache_append(cache, keys, torch.arange(len(keys), dtype=torch.int32))
        return (
            keys,
            cache,
            torch.randint(-5, len(keys) + 5, (3, 2, topk), dtype=torch.int32),
            ints([topk, 0, 7]),
        )

    sources = [source(20, 70), source(3, 9)]
    q, sink = normal(3, 2, 5, d_qk) / 2, torch.tensor([0, 3, -math.inf, math.inf, 9])
    (_, cache, indices, lengths), (_, extra, extra_indices, extra_lengths) = sources
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, *flash_mla.get_mla_metadata(), None, False, bool(row), indices, sink, extra, extra_indices, lengths, extra_lengths
    )  # fmt: skip
    for request in range(3):
        for token in range(2):
            lists = [(k, i[request, token, : n[request]]) for k, _, i, n in sources]
            keys = torch.cat([k[i[(i >= 0) & (i < len(k))]] for k, i in lists])
            wanted = attend(q[request, token, None], keys, keys[..., :512], sink=sink)
            assert_output(out[request, token, None], wanted[0])
            assert_statistic(lse[request, None, :, token], wanted[1], math.inf)
    return sources, q, sink


def test_queries_in_two_tensors(device):
    batch = Batch()
    parts = [part.contiguous() for part in batch.q.split(512, -1)]
    batch.check(
        flash_mla.flash_mla_with_kvcache_q_nope_pe(*parts, *batch.rest(), None, True), causal=True
    )


@pytest.mark.parametrize("scales", [[0.5], [0.5, 1, 0.7]])
@pytest.mark.parametrize(
    ("q_type", "k_type"),
    [
        ("bfloat16", "float8_e4m3fn"),
        ("float16", "float8_e5m2"),
        ("float8_e4m3fn",) * 2,
        ("float8_e4m3fnuz",) * 2,
    ],
)
def test_fp8(device, q_type, k_type, scales):
    batch, scale = Batch(), torch.tensor(scales)
    batch.q, batch.cache = (
        batch.q.to(getattr(torch, q_type)),
        batch.cache.to(getattr(torch, k_type)),
    )
    fp8_queries = {"q_scale": 3 * scale} if q_type == k_type else {}
    for call, q in [
        (flash_mla.flash_mla_with_kvcache_fp8, [batch.q]),
        (flash_mla.flash_mla_with_kvcache_fp8_with_cat, batch.q.split(512, -1)),
    ]:
        result = call(*q, *batch.rest(), descale_q=3 * scale, descale_k=scale)
        assert result[0].dtype == (torch.float16 if q_type == "float16" else torch.bfloat16)
        batch.check(result, k_scale=scale, **fp8_queries)


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp8_e5m2", "float8_e5m2"), ("fp8_e4m3", "float8_e4m3fn")]
)
def test_quantization(device, name, dtype):
    batch, scale = Batch(), torch.tensor(0.7)
    batch.cache = batch.cache.to(getattr(torch, dtype))
    options = {"k_scale": scale, "kv_cache_dtype": name}
    batch.check(
        flash_mla.flash_mla_with_kvcache_quantization(batch.q, *batch.rest(), **options),
        k_scale=scale,
    )
    call = flash_mla.flash_mla_with_kvcache_quantization_q_nope_pe
    as_bytes = (*batch.q.split(512, -1), batch.cache.view(torch.uint8), *batch.rest()[1:])
    batch.check(call(*as_bytes, **options), k_scale=scale)
    with pytest.raises(ValueError, match="kv_cache_dtype is 'int4'"):
        call(*as_bytes, kv_cache_dtype="int4")


@pytest.mark.parametrize(
    ("field", "change", "error", "message"),
    [
        ("q", lambda q: q.float(), TypeError, "q is torch.float32"),
        ("q", lambda q: q[0], ValueError, r"q has the shape \[2, 16, 576\]"),
        ("q", lambda q: q.half(), Error, "must match"),
        ("cache", lambda cache: cache[..., :512], ValueError, "k_cache has rows of 512"),
        ("cache", lambda cache: cache[:1].expand(9, -1, -1, -1), ValueError, "broadcast"),
        ("table", lambda table: table.long(), TypeError, "block_table is torch.int64"),
        ("table", lambda _: None, TypeError, "block_table is a NoneType"),
        ("lengths", lambda lengths: lengths[:2], ValueError, r"cache_seqlens .* must be \[3\]"),
        ("lengths", lambda lengths: lengths.to("meta"), ValueError, "cache_seqlens is on meta"),
        ("d_v", lambda _: 0, ValueError, "head_dim_v is 0"),
        ("meta", lambda _: None, TypeError, "get_mla_metadata"),
    ],
)
def test_bad_arguments_are_named(device, field, change, error, message):
    batch = Batch()
    setattr(batch, field, change(getattr(batch, field)))
    with pytest.raises(error, match=message):
        batch.decode()


def replay_with_new_data():
    """The capture is the process's first call, and is on a stream of its own."""
    torch.set_default_device("cuda")
    batch, graph = Batch((3000, 40)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = batch.decode(causal=True)
    for lengths in ([3000, 40], [0, 2500]):
        batch.lengths.copy_(ints(lengths))
        batch.q.normal_()
        graph.replay()
        batch.check(result, causal=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_a_graph_replays_with_new_data():
    subprocess.run([sys.executable, __file__], check=True)


if __name__ == "__main__":
    replay_with_new_data()
