"""What vLLM's and SGLang's forks of FlashMLA add, called as those engines call it."""

import math
import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
from libmla import flash_mla, tensors
from test_decode import Batch

from reference import assert_output, assert_statistic, attend, ints, normal


def test_out_and_batch_invariance(device):
    batch, out = Batch((900, 70)), normal(2, 2, 16, 512)
    result = batch.decode(out=out, enable_batch_invariant=True)
    assert result[0] is out
    batch.check(result)
    batch.q, batch.table, batch.lengths = batch.q[:1], batch.table[:1], batch.lengths[:1]
    assert torch.equal(batch.decode(enable_batch_invariant=True)[0], out[:1])


@pytest.mark.parametrize("as_object", [False, True])
def test_a_schedule_in_an_engines_own_buffers(device, as_object):
    batch, scale = Batch(), torch.tensor([0.5])
    schedule, splits = flash_mla.get_mla_decoding_metadata(batch.lengths, 32, 1, None, True)
    assert (schedule.shape[1:], splits.shape) == ((8,), (4,))
    buffers = [torch.full_like(x, -7) for x in (schedule, splits)]
    batch.meta, batch.splits = buffers
    if as_object:
        batch.meta = flash_mla.FlashMLASchedMeta(
            tile_scheduler_metadata=buffers[0], num_splits=buffers[1]
        )
    batch.q, batch.cache = (x.to(torch.float8_e4m3fn) for x in (batch.q, batch.cache))
    scales = {"descale_q": scale, "descale_k": scale}
    batch.check(batch.decode(use_legacy=True, is_fp8_kvcache=True, **scales), scale, scale)
    as_bytes = (batch.q, batch.cache.view(torch.uint8), *batch.rest()[1:])
    batch.check(flash_mla.flash_mla_with_kvcache_qkvfp8(*as_bytes, **scales), scale, scale)
    assert all((x == -7).all() for x in buffers)


def sparse_decode(q, cache, lists, **options):
    meta = flash_mla.get_mla_metadata()[0]
    return flash_mla.flash_mla_with_kvcache(
        q, cache, None, None, 512, meta, indices=lists, **options
    )


@pytest.mark.parametrize(
    ("row", "name", "options"),
    [
        (528, "fp8_528", {}),
        (528, "fp8_528_split", {"use_legacy": True}),
        (288, "fp4_288_split", {"use_legacy": True}),
        (584, "fp8_584", {"use_legacy": True}),
        (528, "fp8_528_f32", {"use_legacy": True, "kv_format": "V32_NO_ROPE"}),
        (656, "fp8_528_f32", {}),
    ],
)
def test_the_keywords_choose_among_formats_of_one_size(device, row, name, options):
    keys, cache = normal(128, 1, 512), torch.zeros(2, 64, 1, row, dtype=torch.uint8)
    tensors.cache_append(cache, keys, torch.arange(128), cache_format=name)
    keys = tensors.cache_gather(cache, ints([[0, 1]]), ints([0, 128]), 128, cache_format=name)
    q, lists = normal(1, 1, 64, 512), torch.randperm(128, dtype=torch.int32)[None, None, :90]
    out, _ = sparse_decode(q, cache, lists, **options)
    assert_output(out[0], attend(q[0], keys[lists[0, 0]], keys[lists[0, 0]])[0])


def test_tokens_that_share_a_row_see_only_their_own_keys(device):
    q, cache = normal(2, 1, 3 * 8, 576), normal(1, 64, 1, 576)
    is_seen = torch.rand(2, 3, 64) < 0.5
    bits = (is_seen << torch.arange(26, 29)[:, None]).sum(1)
    lists = torch.nn.functional.pad(bits | torch.arange(64), (0, 6), value=-1).int()[:, None]
    out, lse = sparse_decode(q, cache, lists, heads_per_group=8)
    for group in range(2):
        for token in range(3):
            own, keys = slice(8 * token, 8 * token + 8), cache[0, is_seen[group, token]]
            wanted = attend(q[group, :, own], keys, keys[..., :512])
            assert_output(out[group, :, own], wanted[0])
            assert_statistic(lse[group, own].T, wanted[1])


def test_sparse_prefill_in_base_2_and_with_few_heads(device):
    inputs = (normal(3, 64, 576), normal(50, 1, 576), torch.randint(50, (3, 1, 20)).int(), 0.05)
    out, *statistics = flash_mla.flash_mla_sparse_fwd(*inputs)
    given = torch.empty_like(out)
    in_base_2 = flash_mla.flash_mla_sparse_fwd(*inputs, out=given, return_log2_lse=True)
    assert torch.equal(given, out)
    torch.testing.assert_close(list(in_base_2[1:]), [x * math.log2(math.e) for x in statistics])
    assert flash_mla.flash_mla_sparse_fwd(*inputs, return_log2_lse=False)[1:] == (None, None)
    few = flash_mla.flash_mla_sparse_fwd_small_heads(*inputs, 8)[0]
    assert_output(few, out[:, :8].double())


def test_the_name_flash_mla_is_taken_only_when_asked():
    def python(*arguments, **environment):
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, env=os.environ | environment, text=True).strip()

    program = "import sys, libmla.flash_mla; print('flash_mla' in sys.modules)"
    assert python("-c", program) == "False"
    path = os.pathsep.join([python("-m", "libmla.flash_mla"), *sys.path])
    program = (
        "from flash_mla.flash_mla_interface import FlashMLASchedMeta as Meta; import flash_mla;"
        "from flash_mla import fused_norm_rope_attn_rope_cast;"
        "print(Meta.__module__, flash_mla.__version__)"
    )
    found = python("-c", program, PYTHONPATH=path)
    assert found == f"libmla.flash_mla._plan {flash_mla.__version__}"
