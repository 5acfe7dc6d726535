"""Small DeepSeek models with random weights and the true widths, and their exact log-probabilities."""

from collections import defaultdict

import safetensors.torch
import torch
import transformers

LIMIT = 0.05
VOCABULARY = 512

# No layer has experts, so no rounding can change which are used.
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "max_position_embeddings": 1024,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 256,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "initializer_range": 0.04,
}


def make_v4():
    """It has a layer of each kind. Their experts give zeros, since vLLM's need its compiled code."""
    kinds = ["sliding", "compressed_sparse", "heavily_compressed"]
    shared = [
        "vocab_size",
        "hidden_size",
        "moe_intermediate_size",
        "num_attention_heads",
        "q_lora_rank",
    ]
    shared += [
        "n_routed_experts",
        "num_experts_per_tok",
        "max_position_embeddings",
        "initializer_range",
    ]
    config = transformers.DeepseekV4Config(
        **{name: SIZES[name] for name in shared},
        num_hidden_layers=3,
        layer_types=[f"{kind}_attention" for kind in kinds],
        mlp_layer_types=["moe"] * 3,
        o_groups=2,
        o_lora_rank=64,
        index_topk=80,
        index_n_heads=32,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, weight in model.requires_grad_(False).named_parameters():
        if ".mlp." in name:
            weight.zero_()
        elif name.endswith(("sinks", "position_bias")):
            weight.normal_(3 * name.endswith("sinks"))
    return model


def save_v4(model, folder):
    """With the names of DeepSeek's checkpoint, and no experts."""
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    weights = {
        name.replace("attn.norm", "attn.kv_norm").replace("hc_head.hc", "hc_head"): x.clone()
        for name, x in safetensors.torch.load_file(file).items()
        if ".ffn." not in name
    }
    safetensors.torch.save_file(weights, file)


def make_model(name):
    """In bf16. `name` is "v3", "v32" or "v4"."""
    torch.manual_seed(0)
    if name == "v4":
        return make_v4()
    if name == "v3":
        config = transformers.DeepseekV3Config(**SIZES)
    else:
        config = transformers.DeepseekV32Config(index_topk=256, index_n_heads=32, **SIZES)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save_model(model, folder):
    """Adds a layer for multi-token prediction, made of the last layer's weights."""
    if model.config.model_type == "deepseek_v4":
        return save_v4(model, folder)
    weights, size = model.state_dict(), SIZES["hidden_size"]
    added = {
        name.removeprefix("model.layers.1."): x
        for name, x in weights.items()
        if ".layers.1." in name
    }
    added |= dict.fromkeys(
        ["enorm.weight", "hnorm.weight", "shared_head.norm.weight"], weights["model.norm.weight"]
    )
    added["eh_proj.weight"] = torch.eye(size).repeat(1, 2).bfloat16()
    added["embed_tokens.weight"] = weights["model.embed_tokens.weight"]
    added["shared_head.head.weight"] = weights["lm_head.weight"]
    weights |= {f"model.layers.2.{name}": x.clone() for name, x in added.items()}
    model.config.num_nextn_predict_layers = 1
    model.save_pretrained(folder, state_dict=weights)


def make_prompts(shared=130):
    """One is longer than a chunk of prefill and than the lists, and one has its first `shared` tokens."""
    tokens = torch.randint(
        3, VOCABULARY, (800,), generator=torch.Generator().manual_seed(1)
    ).tolist()
    return [
        tokens[:420],
        tokens[420:445] * 3,
        tokens[:shared] + tokens[500 : 930 - shared],
        tokens[450:453],
    ]


def adopting(recorded):
    """A hook for an indexer, which takes an engine's list wherever that has 95% of its own.

    Engines round the scores' inputs, so they break near-ties otherwise. `recorded` has pairs of a
    token's position and its list, from any request and layer.
    """
    by_position = defaultdict(list)
    for position, chosen in recorded:
        by_position[position].append(chosen)

    def hook(indexer, inputs, lists):
        for position in range(
            indexer.index_topk * getattr(indexer, "compress_rate", 1), lists.shape[1]
        ):
            own = set(lists[0, position].tolist())
            nearest = max(by_position[position], key=lambda x: len(own.intersection(x)), default=[])
            if len(own.intersection(nearest)) >= 0.95 * len(own):
                lists[0, position] = torch.tensor(nearest)

    return hook


@torch.inference_mode()
def largest_error(model, answers, lists):
    """An answer has a prompt, its new tokens, and for each, pairs of a token and a log-probability."""
    model, errors = model.float(), []
    for name, module in model.named_modules():
        if name.endswith(".indexer"):
            module.register_forward_hook(adopting(lists))
    for prompt, tokens, tops in answers:
        exact = (
            model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        )
        for row, top in zip(exact, tops, strict=True):
            errors += [row[token] - value for token, value in top]
    return torch.stack(errors).abs().max().item()
