"""Whole sparse attention layers, through prefill, a second chunk and 20 decode steps."""

import pytest

torch = pytest.importorskip("torch")
import layers
import v41_reference

# The new tokens of two requests in each step.
STEPS = [(150, 37), (70, 101), *[(1, 1)] * 20]
LENGTHS = [sum(counts) for counts in zip(*STEPS, strict=True)]

# The largest error of an output with the lists fixed, and the least overlap of the lists. With bf16
# caches only rounding differs from transformers' float32. e4m3 keeps 4 bits of a value and e2m1 2.
LIMITS = {"bf16": 1e-2, "fp8": 6e-2}
OVERLAPS = {"bf16": 0.995, "fp8_132": 0.96, "fp4_68": 0.87}

SIZES = {
    "vocab_size": 64,
    "pad_token_id": None,
    "hidden_size": 128,
    "moe_intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "q_lora_rank": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 16,
}
LATENT_SIZES = SIZES | {
    "intermediate_size": 16,
    "num_key_value_heads": 4,
    "n_group": 1,
    "topk_group": 1,
    "index_topk": 48,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def serve(layer, inputs):
    """Takes both requests through the steps as one batch. Returns each one's results."""
    cached, results = [0, 0], [[], []]
    for counts in STEPS:
        x = torch.cat(
            [own[old : old + n] for own, old, n in zip(inputs, cached, counts, strict=True)]
        )
        parts = [
            (None, None) if y is None else y.split(counts)
            for y in layer(layers.Step(cached, counts), x)
        ]
        for request, own in enumerate(results):
            own.append([part[request] for part in parts])
            cached[request] += counts[request]
    return [
        [None if y[0] is None else torch.cat(y) for y in zip(*own, strict=True)] for own in results
    ]


def assert_close(out, wanted, limit):
    """In the prompt and in the decode steps, since the second are too few to show in a total."""
    for part in (slice(None, -20), slice(-20, None)):
        assert (out[part] - wanted[part]).norm() <= limit * wanted[part].norm()


def assert_overlap(lists, wanted, least):
    """Over the last 100 tokens, which have far more keys than a list has room for.

    A single token has too few near-ties for that limit, but must agree better than chance does.
    """
    ours, theirs = (v41_reference.as_mask(x, max(LENGTHS)) for x in (lists, wanted))
    common, sizes = (ours & theirs).sum(1), theirs.sum(1)
    assert torch.equal(ours.sum(1), sizes)
    assert common[-100:].sum() >= least * sizes[-100:].sum()
    assert (3 * common >= 2 * sizes).all()


def make_model(model_class, config):
    """Returns a model and its attention, whose weights give logits of standard deviation about 2."""
    config._attn_implementation = "eager"
    model = model_class(config).eval()
    attention = model.layers[0].self_attn
    for name, weight in attention.named_parameters():
        if weight.ndim == 1:
            weight.normal_({"sinks": 3, "bias": 0, "weight": 1}[name.split(".")[-1]], 0.3)
        elif name.endswith(("position_bias", "_ape")):
            weight.normal_()
        else:
            weight.normal_(0, weight.shape[1] ** -0.5 * (2 if name == "q_b_proj.weight" else 1))
    return model, attention


def run_transformers(model, request, embeddings, indexer, given_lists=None):
    """Returns the attention's inputs, outputs and own lists. With `given_lists`, it attends to those."""
    inputs, outputs, lists = [], [], []

    def record(module, args, kwargs, result):
        inputs.append((args[0] if args else kwargs["hidden_states"])[0])
        outputs.append(result[0][0])

    def replace(module, args, own):
        done = sum(map(len, lists))
        lists.append(torch.nn.functional.pad(own[0], (0, 64 - own.shape[2]), value=-1))
        return (
            None
            if given_lists is None
            else given_lists[None, done : done + own.shape[1]].to(own.dtype)
        )

    hooks = [model.layers[0].self_attn.register_forward_hook(record, with_kwargs=True)]
    if indexer is not None:
        hooks.append(indexer.register_forward_hook(replace))
    cache = None
    for chunk in embeddings.split([counts[request] for counts in STEPS]):
        cache = model(inputs_embeds=chunk[None], cache=cache, use_cache=True).cache
    for hook in hooks:
        hook.remove()
    return torch.cat(inputs), torch.cat(outputs), torch.cat(lists) if lists else None


def compare(model, indexer, layer, formats):
    embeddings = [torch.randn(length, SIZES["hidden_size"]) for length in LENGTHS]
    inputs = [run_transformers(model, *each, indexer)[0] for each in enumerate(embeddings)]
    for request, (out, lists) in enumerate(serve(layer, inputs)):
        _, wanted, own_lists = run_transformers(model, request, embeddings[request], indexer, lists)
        assert_close(out, wanted, LIMITS[formats[0].split("_")[0]])
        if indexer is not None:
            assert_overlap(lists, own_lists, OVERLAPS[formats[1]])


@pytest.mark.parametrize("formats", [("bf16", "bf16"), ("fp8_656", "fp8_132")])
@pytest.mark.parametrize("name", ["DeepseekV32", "GlmMoeDsa"])
def test_v32_and_glm_moe_dsa(name, formats):
    transformers = pytest.importorskip("transformers")
    rope = (
        YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}
        if name == "DeepseekV32"
        else None
    )
    config = getattr(transformers, f"{name}Config")(
        **LATENT_SIZES, max_position_embeddings=512, rope_parameters=rope
    )
    model, attention = make_model(getattr(transformers, f"{name}Model"), config)
    layer = layers.LatentLayer(
        attention, 2, formats, model.rotary_emb.inv_freq, name == "DeepseekV32"
    )
    compare(model, attention.indexer, layer, formats)


@pytest.mark.parametrize("formats", [("bf16", "bf16"), ("fp8_528_f32", "fp8_132")])
def test_glm5_next(formats):
    transformers = pytest.importorskip("transformers")
    config = transformers.Glm5NextTextConfig(
        **LATENT_SIZES, index_kpool=4, layer_types=["indexed_attention"]
    )
    model, attention = make_model(transformers.Glm5NextTextModel, config)
    compare(model, attention.indexer, layers.LatentLayer(attention, 2, formats), formats)


@pytest.mark.parametrize("formats", [("bf16", "bf16"), ("fp8_584", "fp4_68")])
@pytest.mark.parametrize("kind", ["sliding", "compressed_sparse", "heavily_compressed"])
def test_v4(kind, formats):
    transformers = pytest.importorskip("transformers")
    config = transformers.DeepseekV4Config(
        **SIZES,
        o_groups=2,
        o_lora_rank=64,
        index_topk=16,
        sliding_window=32,
        max_position_embeddings=512,
        layer_types=[f"{kind}_attention"],
        mlp_layer_types=["moe"],
        rope_parameters=dict(YARN),
    )
    model, attention = make_model(transformers.DeepseekV4Model, config)
    frequencies = getattr(model.rotary_emb, f"{attention.rope_layer_type}_inv_freq")
    indexer = getattr(attention.compressor, "indexer", None)
    compare(model, indexer, layers.V4Layer(attention, 2, formats, frequencies), formats)


@pytest.mark.parametrize("ratio", [2, 1])
def test_v41(ratio):
    """The reference has the same quantizers, so only the rounding of queries and outputs differs."""
    w = v41_reference.make_weights(ratio)
    inputs = [torch.randn(length, v41_reference.HIDDEN) for length in LENGTHS]
    for x, found in zip(inputs, serve(layers.V41Layers(w, 2), inputs), strict=True):
        wanted = v41_reference.run(w, x, [found[1], found[3]], found[4])
        for index in (0, 2):
            assert_close(found[index], wanted[index], LIMITS["bf16"])
        for index in (1, 3, 4):
            assert_overlap(found[index], wanted[index], OVERLAPS["bf16"])
