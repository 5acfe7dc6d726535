"""The backward passes, against PyTorch's autograd in float64."""

import pytest

torch = pytest.importorskip("torch")
from libmla import flash_mla, tensors
from torch.nn import functional

from reference import assert_output, attend, ints, normal

LIMITS = {torch.bfloat16: 8e-3, torch.float32: 2e-4}


def assert_gradients(ours, theirs, *inputs):
    """Both functions return a tuple of results."""
    exact = [x.double().requires_grad_() for x in inputs]
    inputs = [x.clone().requires_grad_() for x in inputs]
    found, wanted = ours(*inputs), theirs(*exact)
    incoming = [torch.randn_like(x) for x in found]
    for x, y in zip(found, wanted, strict=True):
        assert_output(x.detach(), y.detach())
    found = torch.autograd.grad(found, inputs, incoming)
    wanted = torch.autograd.grad(wanted, exact, [x.double() for x in incoming])
    for x, y in zip(found, wanted, strict=True):
        assert_output(x, y, LIMITS[x.dtype])


def test_prefill_with_rope_apart_and_sinks(device):
    def ours(q, q_rope, k, k_rope, v, sinks):
        parts = {"q_rope": q_rope[None], "k": k[None], "k_rope": k_rope[None], "v": v[None]}
        out, lse = tensors.prefill(q[None], **parts, sinks=sinks, causal=True, softcap=5.0)
        return out[0], lse[0]

    def theirs(q, q_rope, k, k_rope, v, sinks):
        keys = torch.cat([k, k_rope.expand(-1, 2, -1)], -1)
        return attend(torch.cat([q, q_rope], -1), keys, v, causal=True, sink=sinks, softcap=5)[:2]

    shapes = [(30, 4, 128), (30, 4, 64), (70, 2, 128), (70, 1, 64), (70, 2, 128)]
    assert_gradients(ours, theirs, *(normal(*shape) for shape in shapes), torch.randn(4) + 4)


@pytest.mark.parametrize("products", ["exact", "fast_backward"])
def test_causal_prefill(device, products):
    def ours(q, k, v):
        out, lse = tensors.prefill(q[None], k=k[None], v=v[None], causal=True, products=products)
        return out[0], lse[0]

    def theirs(q, k, v):
        return attend(q, k, v, causal=True)[:2]

    assert_gradients(ours, theirs, normal(150, 4, 192), normal(200, 2, 192), normal(200, 2, 128))


def test_the_drop_in_s_packed_sequences(device):
    def ours(qkv):
        return flash_mla.flash_attn_varlen_qkvpacked_func(
            qkv, ints([0, 66, 75]), 66, 192, causal=True
        )

    def theirs(qkv):
        results = [attend(*own.split(192, -1), causal=True)[:2] for own in qkv.split([66, 9])]
        return tuple(torch.cat(parts) for parts in zip(*results, strict=True))

    assert_gradients(ours, theirs, normal(75, 3, 512))


def test_the_drop_in_s_sparse_prefill(device):
    lists = torch.randint(-5, 40, (6, 2, 24), dtype=torch.int32)

    def ours(q, kv, sinks):
        return flash_mla.flash_mla_sparse_fwd(q, kv, lists, 0.05, attn_sink=sinks)[::2]

    def theirs(q, kv, sinks):
        counts = (lists[..., None] == torch.arange(40)).sum(2).repeat_interleave(4, 1)
        return attend(q, kv, kv[..., :512], 0.05, sink=sinks, bias=counts.double().log())[:2]

    assert_gradients(ours, theirs, normal(6, 8, 576), normal(40, 2, 576), torch.randn(8) + 4)


@pytest.mark.parametrize("tile", [(4, 4, 4), (4, 8, 4), (4, 8, 8)])
def test_video_sparse_attention(device, tile):
    size = tile[0] * tile[1] * tile[2]
    sizes = ints([size, 9, size - 3])
    is_valid = (torch.arange(size) < sizes[:, None]).flatten()

    def theirs(q, k, v, gate):
        means = [
            (x * is_valid[:, None]).unflatten(2, (3, size)).sum(3) / sizes[:, None]
            for x in (q, k, v)
        ]
        coarse = functional.scaled_dot_product_attention(*means).repeat_interleave(size, 2)
        scores = means[0] @ means[1].mT
        chosen = scores > scores.amin(-1, keepdim=True)
        mask = chosen.repeat_interleave(size, 2).repeat_interleave(size, 3) & is_valid
        sparse = functional.scaled_dot_product_attention(q, k, v, mask)
        return ((coarse * gate + sparse) * is_valid[:, None],)

    def ours(q, k, v, gate):
        return (tensors.video_sparse_attn(q, k, v, sizes, sizes.long(), 2, tile, gate),)

    assert_gradients(ours, theirs, *(normal(1, 2, 3 * size, 64) for _ in range(4)))


def scan_in_steps(u, delta, a, b, c, d, z, bias):
    """b and c have a row for each channel, or one for all."""
    dt, h, outs = functional.softplus(delta + bias[:, None]), 0, []
    for t in range(u.shape[-1]):
        h = (dt[..., t, None] * a).exp() * h + (dt * u)[..., t, None] * b[..., t]
        outs.append((h * c[..., t]).sum(-1))
    return (torch.stack(outs, -1) + d[:, None] * u) * functional.silu(z), h


def scan_inputs(dtype, batch=2, channels=6, steps=37, states=4):
    """The arrays of steps are channels-last."""
    u, delta, z = (normal(batch, steps, channels, dtype=dtype).mT for _ in range(3))
    b, c = (normal(batch, steps, states, dtype=dtype).mT for _ in range(2))
    a, d, bias = (
        -torch.rand(channels, states) - 0.5,
        torch.randn(channels),
        torch.randn(channels) - 3,
    )
    return [u, delta, a, b, c, d, z, bias]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_b_constant", [False, True])
def test_selective_scan_fn(device, dtype, is_b_constant):
    def theirs(u, delta, a, b, c, *rest):
        b = b[..., None].expand(-1, -1, u.shape[-1]) if is_b_constant else b[:, None]
        return scan_in_steps(u, delta, a, b, c[:, None], *rest)

    inputs = scan_inputs(dtype)
    if is_b_constant:
        inputs[3] = torch.randn_like(inputs[2])
    assert_gradients(lambda *x: tensors.selective_scan_fn(*x, True, True), theirs, *inputs)


def test_ragged_chunks_that_update_one_state(device):
    def ours(u, delta, a, b, c, d, z, bias):
        state, outs = torch.zeros(2, *a.shape), []
        for steps in (slice(0, 20), slice(20, 37)):
            own = [torch.cat(list(x[..., steps]), -1) for x in (u, delta, b, c, z)]
            options = {"initial_state": state, "final_state": state, "z": own[4], "d": d}
            offsets = torch.arange(3, dtype=torch.int32) * (steps.stop - steps.start)
            out = tensors.scan(
                *own[:2], a, *own[2:4], delta_bias=bias, softplus=True, offsets=offsets, **options
            )
            outs.append(torch.stack(out.chunk(2, -1)))
        return torch.cat(outs, -1), state

    def theirs(u, delta, a, b, c, *rest):
        return scan_in_steps(u, delta, a, b[:, None], c[:, None], *rest)

    assert_gradients(ours, theirs, *scan_inputs(torch.float32))


def test_a_pool_of_states_with_segments(device):
    u, delta, a, b, c, d, z, bias = scan_inputs(torch.float32, batch=3, steps=100)
    pool = torch.full((5, 2, *a.shape), torch.nan, dtype=torch.bfloat16)[:, 0]
    options = {"d": d, "z": z, "delta_bias": bias, "softplus": True, "segments": 3}
    options |= {"initial_state": pool, "final_state": pool, "state_indices": ints([4, -1, 0])}
    options["has_initial_state"] = torch.zeros(3, dtype=torch.bool)
    out = tensors.scan(u, delta, a, b, c, out=torch.zeros_like(u), **options)
    wanted, states = scan_in_steps(
        *(x.double() for x in (u, delta, a, b[:, None], c[:, None], d, z, bias))
    )
    assert_output(out[::2], wanted[::2])
    assert_output(pool[[4, 0]], states[::2])
    assert not out[1].any() and pool[1:4].isnan().all()
    with pytest.raises(NotImplementedError, match="does not take state_indices"):
        tensors.scan(u.requires_grad_(), delta, a, b, c, **options)


@pytest.mark.parametrize("name", ["prefill", "vsa", "scan"])
def test_a_compiled_call_has_the_same_gradients(name):
    def loss(x):
        if name == "scan":
            return tensors.scan(
                x[0], x[0], -x[0, 0].T[:4, :4].float().abs(), x[0], x[0], softplus=True
            ).sum()
        return (tensors.vsa(x, x, x, 1) if name == "vsa" else tensors.prefill(x, k=x, v=x)[0]).sum()

    x = normal(1, 9, 4, 16).requires_grad_()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(x), x) for each in (compiled, loss)))


def train(attention, steps=200, width=64, heads=2, length=24, words=16):
    """Returns the losses of one attention layer that learns to name the token before the last."""
    torch.manual_seed(0)
    shapes = [(words, width), (length, width), (width, 3 * width), (width, words)]
    embedding, places, to_qkv, to_words = weights = [
        (torch.randn(s) / 4).requires_grad_() for s in shapes
    ]
    optimizer, losses = torch.optim.Adam(weights, 3e-3), []
    for _ in range(steps):
        tokens = torch.randint(words, (8, length))
        qkv = ((embedding[tokens] + places) @ to_qkv).bfloat16().unflatten(-1, (3, heads, -1))
        logits = attention(*qkv.unbind(2)).flatten(2).float() @ to_words
        loss = functional.cross_entropy(logits[:, 1:].mT, tokens[:, :-1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def test_training_follows_the_loss_curve_of_pytorch_s_attention(device):
    def stock(*qkv):
        heads_first = (x.transpose(1, 2) for x in qkv)
        return functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    ours, theirs = train(lambda q, k, v: tensors.prefill(q, k=k, v=v, causal=True)[0]), train(stock)
    print(
        f"loss {ours[0]:.3f} to {ours[-1]:.4f}; largest gap {(ours / theirs - 1).abs().max():.4f}"
    )
    assert ours[-1] < ours[0] / 10
    torch.testing.assert_close(ours, theirs, rtol=0.03, atol=0)
