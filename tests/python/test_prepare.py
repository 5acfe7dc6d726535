"""What libmla.tensors adds to mla_prepare and to the options of selection. test_layers.py has their uses."""

import pytest

torch = pytest.importorskip("torch")
from libmla import tensors

from reference import assert_output, ints, normal


def test_a_slice_of_a_projection_is_normalized_in_place(device):
    both, weight = normal(3, 200), normal(128)
    before = both.clone()
    part = both[:, 8:136]
    assert tensors.prepare(part, norm="rms", norm_weight=weight, out=part).out is part
    assert_output(
        part, torch.nn.functional.rms_norm(before[:, 8:136].double(), [128], weight.double(), 1e-6)
    )
    assert torch.equal(both[:, :8], before[:, :8]) and torch.equal(both[:, 136:], before[:, 136:])


def test_scales_with_the_tokens_adjacent(device):
    values, scales = normal(5, 2, 256), torch.empty(2, 2, 8).permute(2, 0, 1)[:5]
    codes = tensors.prepare(values, out_dtype=torch.float8_e4m3fn, scales=scales).out
    amax = values.float().unflatten(2, (2, 128)).abs().amax(3)
    assert torch.equal(scales, (amax / 448).log2().ceil().exp2())
    wanted = (values.float() / scales.repeat_interleave(128, 2)).to(torch.float8_e4m3fn)
    assert torch.equal(codes.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize("scales_dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("compiles", [False, True])
def test_prefill_and_cast_gives_the_bits_of_the_two_calls(device, scales_dtype, compiles):
    cast = tensors.prefill_and_cast
    if compiles:
        cast = torch.compile(cast, backend="aot_eager", fullgraph=True)
    options = {"group_size": 32, "scales_dtype": scales_dtype}
    for _ in range(2):  # the second call reuses the first one's description
        q, cache = normal(2, 3, 64, 512), normal(90, 1, 512)
        lists = torch.randint(-1, 90, (2, 3, 50), dtype=torch.int32)
        positions, cos_sin = torch.randint(0, 20, (6,)), torch.randn(20, 64)
        out, lse = tensors.prefill(q, cache, indices=lists)
        codes, scales, _ = tensors.prepare(
            out.flatten(0, 1),
            positions=positions,
            cos_sin=cos_sin,
            inverse=True,
            out_dtype=torch.float8_e4m3fn,
            **options,
        )
        got = cast(q, cache, positions, cos_sin, indices=lists, **options)
        assert torch.equal(got.codes.flatten(0, 1).view(torch.uint8), codes.view(torch.uint8))
        assert torch.equal(got.scales.flatten(0, 1), scales)
        assert torch.allclose(got.lse, lse, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "batch"}, "norm is 'batch'"),
        ({"epsilon": 1e-5}, "norm is None; it is required with epsilon"),
        ({"inverse": True}, "cos_sin is None; it is required with inverse"),
        ({"norm": "rms", "norm_width": 64, "norm_weight": torch.ones(128)}, r"it must be \[64\]"),
        ({"out": torch.empty(2, 64)}, r"out has the shape \[2, 64\]"),
        ({"gates": torch.ones(2, 128), "state": torch.ones(1, 4, 2, 64)}, "state has the shape"),
        ({"out_dtype": torch.float8_e4m3fn, "scales": torch.ones(1, 1).expand(2, 1)}, "broadcast"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        tensors.prepare(torch.ones(2, 128), **options)


def test_selection_in_a_range_with_kept_keys(device):
    """Key j scores j, so the best are the last."""
    keys = torch.zeros(1, 40, 128, dtype=torch.bfloat16)
    keys[0, :, 0] = torch.arange(40)
    lists, counts = tensors.select(
        torch.ones(1, 2, 1, 128, dtype=torch.bfloat16),
        torch.ones(1, 2, 1),
        keys,
        4,
        page_table=ints([[0]]),
        kv_lens=ints([40]),
        starts=ints([[10, 38]]),
        ends=ints([[20, 99]]),
        keep_first=2,
    )
    assert lists.tolist() == [[[10, 11, 18, 19], [38, 39, -1, -1]]]
    assert counts.tolist() == [[4, 2]]
