#!/usr/bin/env python3
"""Generates with transformers' DeepSeek-V3 on libmla.

The model is small, with seeded weights, but its heads and latent rows have the true widths. The
program compares the new tokens' logits with the stock model's in float32.
"""

import argparse
import sys

import torch
from libmla_integrations.transformers import LatentCache
from torch import Tensor
from transformers import AutoModelForCausalLM, DeepseekV3Config

PROMPT_TOKENS, NEW_TOKENS = 45, 24


@torch.inference_mode()
def compare(device: str, dtype: torch.dtype) -> tuple[float, float]:
    """The worst position's relative error in its logits: libmla's, and the stock model's."""
    torch.manual_seed(0)
    config = DeepseekV3Config(
        vocab_size=1000,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=128,
        initializer_range=0.08,  # so that attention is far from flat
        eos_token_id=None,
    )
    model = AutoModelForCausalLM.from_config(config, attn_implementation="libmla", dtype=dtype)
    result = (
        model.to(device)
        .eval()
        .generate(
            torch.randint(1000, (3, PROMPT_TOKENS), device=device),
            cache=LatentCache(model.config),
            max_new_tokens=NEW_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
    )

    model.set_attn_implementation("sdpa")
    stock = model(result.sequences).logits[:, PROMPT_TOKENS - 1 : -1]
    exact = model.float()(result.sequences).logits[:, PROMPT_TOKENS - 1 : -1]

    def error(found: Tensor) -> float:
        return float(((found - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2))).max())

    return error(torch.stack(result.logits, 1)), error(stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    options = parser.parse_args()
    ours, stock = compare(options.device, getattr(torch, options.dtype))
    print(f"logits are {ours:.2e} from float32's with libmla, and {stock:.2e} with stock attention")
    sys.exit(0 if ours < 1.5 * stock else "libmla's are too far off")


if __name__ == "__main__":
    main()
