"""transformers' `generate` on libmla, against the stock model in float32."""

import copy
import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
from libmla_integrations.transformers import LatentCache
from models import LIMIT, largest_error, make_model, make_prompts


@pytest.fixture(params=["v3", "v32"])
def models(request):
    """On libmla, and stock."""
    stock = make_model(request.param)
    model = copy.deepcopy(stock)
    model.set_attn_implementation("libmla")
    return model, stock


def generate(model, prompts, **options):
    """Pads the prompts on the left."""
    width = max(map(len, prompts))
    tokens = torch.tensor([[0] * (width - len(x)) + x for x in prompts])
    options.update(max_new_tokens=6, min_new_tokens=6, do_sample=False, pad_token_id=0)
    return model.generate(
        tokens,
        attention_mask=tokens != 0,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


@pytest.mark.parametrize("is_paged", [True, False])
def test_log_probabilities_of_a_padded_batch(models, is_paged):
    (model, stock), prompts = models, make_prompts()
    lists, padding = [], [max(map(len, prompts)) - len(x) for x in prompts]

    def record(indexer, inputs, options, chosen):
        first = options["cache"].get_seq_length(indexer.layer_idx) - chosen.shape[1]
        for own, skipped in zip(chosen, padding, strict=True):
            lists.extend(enumerate((own - skipped).tolist(), first - skipped))

    for layer in model.model.layers:
        if hasattr(layer.self_attn, "indexer"):
            layer.self_attn.indexer.register_forward_hook(record, with_kwargs=True)
    result = generate(model, prompts, cache=LatentCache(model.config) if is_paged else None)
    values, tokens = torch.stack(result.logits, 1).log_softmax(-1).topk(10)
    tops = [
        [list(zip(*pair, strict=True)) for pair in zip(*x, strict=True)]
        for x in zip(tokens, values, strict=True)
    ]
    answers = zip(prompts, result.sequences[:, -6:].tolist(), tops, strict=True)
    assert largest_error(stock, answers, lists) < LIMIT


def test_beams_that_share_pages_give_what_copied_ones_give(models):
    model, prompts = models[0], [x[:61] for x in make_prompts()[:2]]
    cache = LatentCache(model.config)
    paged, copied = (generate(model, prompts, num_beams=3, cache=x) for x in (cache, None))
    assert torch.equal(paged.sequences, copied.sequences)
    torch.testing.assert_close(paged.logits, copied.logits, atol=LIMIT, rtol=0)


@torch.inference_mode()
def test_a_cropped_cache_continues_from_where_it_ends(models):
    (model, stock), tokens = models, torch.tensor(make_prompts()[:1])[:, :150]
    cache = LatentCache(model.config)
    model(torch.cat([tokens[:, :60], tokens[:, :30]], 1), cache=cache)
    cache.crop(-30)
    found = model(tokens[:, 60:], cache=cache).logits
    torch.testing.assert_close(
        found.float(), stock.float()(tokens).logits[:, 60:], atol=LIMIT, rtol=0
    )


@torch.inference_mode()
def test_a_mask_with_holes(models):
    (model, stock), tokens = models, torch.tensor(make_prompts()[:1])[:, :40]
    mask = torch.arange(40)[None] % 3 != 1
    found, wanted = (x(tokens, attention_mask=mask).logits[mask] for x in (model, stock.float()))
    torch.testing.assert_close(found.float(), wanted, atol=LIMIT, rtol=0)


def test_the_cache_refuses_a_stock_model(models):
    with pytest.raises(ValueError, match="attn_implementation='libmla'"):
        LatentCache(models[1].config)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_example_is_as_near_to_float32_as_the_stock_model(dtype):
    example = runpy.run_path(f"{Path(__file__).parents[2]}/examples/deepseek_v3.py")
    ours, stock = example["compare"]("cpu", dtype)
    assert ours < 1.5 * stock < 0.1
