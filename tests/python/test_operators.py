"""The other operators through the bindings, against PyTorch's own arithmetic."""

import ctypes

import libmla
import pytest

torch = pytest.importorskip("torch")

from libmla.tensors import Call, cache_append, strides_of


def error(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).item()


def test_selects_from_a_cache_that_append_wrote(device):
    keys = torch.randint(-8, 9, (100, 1, 128)).bfloat16()
    cache = torch.zeros(2, 64, 1, 132, dtype=torch.uint8)
    cache_append(cache, keys, torch.arange(100, dtype=torch.int32))
    # A page is its rows, and then their scales.
    codes = cache.view(2, -1)[:, : 64 * 128].view(torch.float8_e4m3fn).float().view(128, 128)
    scales = cache.view(2, -1)[:, 64 * 128 :].contiguous().view(torch.float32).view(128, 1)
    assert torch.equal((codes * scales)[:100], keys[:, 0].float())

    q, weights = torch.randn(32, 128).bfloat16(), torch.randn(32)
    table, lengths = torch.tensor([0, 1]).int(), torch.tensor([100]).int()
    chosen, scores = torch.empty(10, dtype=torch.int32), torch.zeros(128)
    call = Call(q.device)
    args = libmla.SelectArgs(
        batch=1,
        heads=32,
        q=q.data_ptr(),
        weights=weights.data_ptr(),
        cache=ctypes.pointer(call.cache("cache", cache, 128)),
        kv_lens=lengths.data_ptr(),
        page_table=table.data_ptr(),
        page_table_len=2,
        topk=10,
        indices=chosen.data_ptr(),
        scores=scores.data_ptr(),
    )
    args.workspace_bytes = call.context.select_query(args).workspace_bytes
    args.workspace = call.scratch(args.workspace_bytes)
    call.context.select(args, call.stream)
    expected = weights.double() @ (q.double() @ keys[:, 0].double().T).relu()
    assert error(scores[:100], expected) < 1e-5
    assert chosen.tolist() == sorted(expected.topk(10).indices.tolist())

    best = libmla.TopkArgs(rows=1, len=100, topk=1, scores=args.scores, indices=args.indices)
    call.context.topk(best, call.stream)
    assert chosen[0] == expected.argmax()


def test_video_sparse_attention_with_heads_outside_tokens(device):
    centres = torch.randn(4, 1, 2, 5, 1, 64)
    q, k, v, gate = (torch.randn(4, 1, 2, 5, 64, 64) + centres).flatten(3, 4).bfloat16()
    out = torch.empty_like(q)
    call = Call(q.device)
    args = libmla.VsaArgs(batch=1, heads=2, d=64, q_len=320, topk=2)
    for name, tensor in {"q": q, "k": k, "v": v, "gate": gate, "out": out}.items():
        setattr(args, name, tensor.data_ptr())
        setattr(args, f"{name}_strides", strides_of(tensor.transpose(1, 2)))
    args.workspace_bytes = call.context.vsa_query(args).workspace_bytes
    args.workspace = call.scratch(args.workspace_bytes)
    call.context.vsa(args, call.stream)

    q, k, v = q.double(), k.double(), v.double()
    q_means, k_means, v_means = (each.unflatten(2, (5, 64)).mean(3) for each in (q, k, v))
    logits = q_means @ k_means.mT / 8
    seen = logits >= logits.topk(2).values[..., -1:]
    mask = seen.repeat_interleave(64, 2).repeat_interleave(64, 3)
    sparse = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    coarse = (logits.softmax(-1) @ v_means).repeat_interleave(64, 2)
    assert error(out, coarse * gate + sparse) < 4e-3


def test_scan(device):
    u, delta, b, c = (torch.randn(2, rows, 20) for rows in (6, 3, 4, 4))
    a, d, bias = -torch.rand(6, 4), torch.randn(6), torch.randn(3)
    out, state = torch.empty_like(u), torch.empty(2, 6, 4)
    args = libmla.ScanArgs(batch=2, channels=6, steps=20, states=4, delta_channels=3, softplus=1)
    arrays = {"u": u, "delta": delta, "b": b, "c": c, "a": a, "d": d, "delta_bias": bias}
    for name, tensor in {**arrays, "out": out, "final_state": state}.items():
        setattr(args, name, tensor.data_ptr())
    call = Call(u.device)
    call.context.scan(args, call.stream)

    dt = torch.nn.functional.softplus(delta.double() + bias[:, None]).repeat_interleave(2, 1)
    h = torch.zeros(2, 6, 4)
    for step in range(20):
        now = dt[..., step, None]
        h = (now * a).exp() * h + now * b[:, None, :, step] * u[..., step, None]
        assert error(out[..., step], (h * c[:, None, :, step]).sum(2) + d * u[..., step]) < 1e-5
    assert error(state, h) < 1e-5
