"""Every operator, and the drop-in, under PyTorch's compiler and tracers."""

import pytest

torch = pytest.importorskip("torch")
from libmla import flash_mla, tensors
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from reference import ints, normal


def pages(rows):
    """x as a cache with one page for each request."""
    table = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)[:, None]
    return {"page_table": table, "kv_lens": table[:, 0] + 2}


def append_and_gather(x):
    cache, slots = torch.zeros_like(x), torch.arange(x.shape[0], device=x.device)
    tensors.cache_append(cache, x[:, 1], slots * x.shape[1])
    offsets = torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device)
    return tensors.cache_gather(cache, pages(x)["page_table"], offsets, x.shape[0]), cache


def prepare(x):
    rope = {"positions": pages(x)["kv_lens"] % 2, "cos_sin": x[0, :, :64]}
    options = {"norm": "rms", "out_dtype": torch.uint8, "head_weights": x[..., 0]}
    return tuple(tensors.prepare(x, **rope, **options))


def pool(x):
    state, requests = (
        x.new_zeros(x.shape[0], 1, 2, 128, dtype=torch.float32),
        pages(x)["kv_lens"] - 2,
    )
    options = {"gates": x[:, 1], "state": state, "state_indices": requests, "positions": requests}
    return tensors.prepare(x[:, 0], **options).out, state


def scan(x):
    u = x.float()
    return (tensors.scan(u, u, -u[0, :, :8].abs(), u, u, softplus=True),)


def drop_in_decode(x):
    table, lengths = pages(x).values()
    meta, _ = flash_mla.get_mla_metadata()
    return flash_mla.flash_mla_with_kvcache(x[:, None], x[:, :, None], table, lengths, 64, meta)


def drop_in_sparse_prefill(x):
    lists = pages(x)["page_table"][:, None]
    return flash_mla.flash_mla_sparse_fwd(x, x[:, :1], lists, 0.1, 64)


def drop_in_varlen(x):
    offsets = torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device)
    return flash_mla.flash_attn_varlen_func(x, x, x, offsets, offsets, 1, 1)


# Each takes [batch, 8, 128], and returns a tuple of tensors.
CALLS = {
    "decode": lambda x: tensors.decode(x, x, causal=True, **pages(x)),
    "prefill": lambda x: tensors.prefill(x[None], k=x[None], v=x[None], causal=True),
    "merge": lambda x: tensors.merge([x, -2 * x], [x[..., 0].float(), x[..., 1].float()]),
    "cache": append_and_gather,
    "prepare": prepare,
    "pool": pool,
    "select": lambda x: tensors.select(x, x[..., 0].float(), x, 3, **pages(x)),
    "topk": lambda x: tensors.topk(x.float(), 5),
    "vsa": lambda x: (tensors.vsa(x[None], x[None], x[None], 1),),
    "scan": scan,
    "drop_in_decode": drop_in_decode,
    "drop_in_sparse_prefill": drop_in_sparse_prefill,
    "drop_in_varlen": drop_in_varlen,
}


@pytest.fixture(params=CALLS)
def call(request):
    return CALLS[request.param]


@pytest.fixture(params=["cpu", "cuda"])
def inputs(request):
    """Of two batch sizes. No default device is set, since that is a mode that tracers would see."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return [normal(batch, 8, 128).to(request.param) for batch in (3, 3, 5)]


def assert_same(found, wanted):
    torch.testing.assert_close(tuple(found), tuple(wanted), rtol=0, atol=0)


class Module(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, x):
        return self.call(x)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "libmla":
            self.calls.append((operator, args, kwargs))
        return operator(*args, **kwargs or {})


def test_opcheck(call, inputs):
    with Recorder() as recorder:
        call(inputs[0])
    assert recorder.calls
    for operator, args, kwargs in recorder.calls:
        args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, args)
        assert set(torch.library.opcheck(operator, args, kwargs).values()) == {"SUCCESS"}


def test_one_dynamic_graph_serves_every_batch_size(call, inputs):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled(inputs[0]), call(inputs[0]))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(inputs[2]), call(inputs[2]))


def test_inductor_appends_in_place_before_it_decodes(inputs):
    def step(x, cache, slots, table, lengths):
        tensors.cache_append(cache, x[:, 0], slots)
        return tensors.decode(x, cache, page_table=table, kv_lens=lengths)

    x, caches = inputs[0], [inputs[1], inputs[1].clone()]
    rest = (ints([0, 8, 16]).to(x.device), *pages(x).values())
    assert_same(torch.compile(step, fullgraph=True)(x, caches[0], *rest), step(x, caches[1], *rest))
    assert torch.equal(*caches)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "trace",
    [
        lambda call, x: make_fx(lambda x: call(x))(x),
        lambda call, x: make_fx(lambda x: call(x), pre_dispatch=True)(x),
        lambda call, x: make_fx(lambda x: call(x), tracing_mode="symbolic")(x),
        lambda call, x: torch.export.export(Module(call), (x,)).module(),
    ],
    ids=["make_fx", "pre_dispatch", "symbolic", "export"],
)
def test_a_traced_graph_runs_on_other_data(call, inputs, trace):
    assert_same(trace(call, inputs[0])(inputs[1]), call(inputs[1]))


@pytest.mark.filterwarnings("ignore")
def test_the_jit_tracer_is_refused(call, inputs):
    with pytest.raises(NotImplementedError, match="cannot record"):
        torch.jit.trace(call, inputs[0])


def test_meta_tensors_give_the_results_shapes(call, inputs):
    for found, wanted in zip(call(inputs[0].to("meta")), call(inputs[0]), strict=True):
        assert (found.shape, found.stride(), found.dtype) == (
            wanted.shape,
            wanted.stride(),
            wanted.dtype,
        )


def test_a_captured_graph_replays_on_other_data(call, inputs):
    x = inputs[0]
    if not x.is_cuda:
        pytest.skip("only GPUs have graphs")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call(x)
    x.copy_(inputs[1])
    graph.replay()
    assert_same(results, call(x))


def test_autograd_notices_an_overwritten_tensor(inputs):
    x, out, _ = inputs
    loss = (x.clone().requires_grad_() * out).sum()
    tensors.decode(x, x, out=out, **pages(x))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_c_api_is_refused_under_a_tracer(inputs):
    with pytest.raises(NotImplementedError, match="cannot record"):
        make_fx(lambda x: tensors.Call(x.device))(inputs[0])
