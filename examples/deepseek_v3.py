#!/usr/bin/env python3
"""Runs transformers' DeepSeek-V3 with libmla doing its prefill, its cache and its decode.

The model is small, with seeded weights, but its heads and latent rows have the true widths. It
generates some tokens, and compares their logits with the stock model's in float32.
"""

import argparse
import copy
import sys
from typing import Any

import torch
from libmla import flash_mla
from libmla.tensors import cache_append
from torch import Tensor
from transformers.models.deepseek_v3 import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave

PAGE_SIZE = 16
LATENT, ROPE, NOPE = 512, 64, 128


class Step:
    """What the layers of one forward pass share: `count` new tokens for each request."""

    def __init__(self, page_table: Tensor, start: int, count: int) -> None:
        batch, device = len(page_table), page_table.device
        self.page_table = page_table
        self.is_prefill = start == 0
        self.positions = torch.arange(start, start + count, device=device)
        pages = page_table[:, self.positions // PAGE_SIZE]
        self.slots = (pages * PAGE_SIZE + self.positions % PAGE_SIZE).flatten().int()
        self.offsets = torch.arange(batch + 1, dtype=torch.int32, device=device) * count
        self.lengths = page_table.new_full((batch,), start + count)
        self.plan, _ = flash_mla.get_mla_metadata()


class Attention(torch.nn.Module):
    """Takes the place of a DeepseekV3Attention, and uses its weights."""

    def __init__(self, stock: Any, pages: int) -> None:
        super().__init__()
        self.stock = stock
        self.cache = stock.o_proj.weight.new_empty(pages, PAGE_SIZE, 1, LATENT + ROPE)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        step: Step,
        **_: Any,
    ) -> tuple[Tensor, None]:
        stock = self.stock
        q = stock.q_b_proj(stock.q_a_layernorm(stock.q_a_proj(hidden_states)))
        q_nope, q_rope = q.unflatten(-1, (stock.num_heads, -1)).split([NOPE, ROPE], -1)
        latent, k_rope = stock.kv_a_proj_with_mqa(hidden_states)[:, :, None].split(
            [LATENT, ROPE], -1
        )
        latent = stock.kv_a_layernorm(latent)
        rotate: Any = apply_rotary_pos_emb_interleave
        q_rope, k_rope = rotate(q_rope, k_rope, *position_embeddings, unsqueeze_dim=2)
        cache_append(self.cache, torch.cat([latent, k_rope], -1).flatten(0, 1), step.slots)
        if step.is_prefill:
            out = self.prefill(torch.cat([q_nope, q_rope], -1), latent, k_rope, step)
        else:
            out = self.decode(q_nope, q_rope, step)
        return stock.o_proj(out.flatten(2)), None

    def prefill(self, q: Tensor, latent: Tensor, k_rope: Tensor, step: Step) -> Tensor:
        """Expands each latent row into a key and a value for every head."""
        batch, count, heads, _ = q.shape
        k_nope, v = self.stock.kv_b_proj(latent).view(batch, count, heads, -1).split(NOPE, -1)
        k = torch.cat([k_nope, k_rope.expand(-1, -1, heads, -1)], -1)
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
        out, _ = flash_mla.flash_attn_varlen_func(
            q, k, v, step.offsets, step.offsets, count, count, 0, self.stock.scaling, causal=True
        )
        return out.view(batch, count, heads, -1)

    def decode(self, q_nope: Tensor, q_rope: Tensor, step: Step) -> Tensor:
        """Absorbs that expansion into the queries and the output, and reads the cache as it is."""
        to_key, to_value = self.stock.kv_b_proj.weight.view(-1, 2 * NOPE, LATENT).split(NOPE, 1)
        out, _ = flash_mla.flash_mla_with_kvcache_q_nope_pe(
            torch.einsum("bqhn,hnl->bqhl", q_nope, to_key),
            q_rope,
            self.cache,
            step.page_table,
            step.lengths,
            LATENT,
            step.plan,
            softmax_scale=self.stock.scaling,
            causal=True,
        )
        return torch.einsum("bqhl,hvl->bqhv", out, to_value)


def make_model() -> Any:
    torch.manual_seed(0)
    # Every expert is used, so that no rounding can change which.
    sizes: dict[str, Any] = {
        "vocab_size": 1000,
        "hidden_size": 256,
        "intermediate_size": 256,
        "moe_intermediate_size": 64,
        "num_hidden_layers": 3,
        "first_k_dense_replace": 2,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 128,
        "n_routed_experts": 4,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "initializer_range": 0.08,  # so that attention is far from flat
    }
    model_class: Any = DeepseekV3ForCausalLM
    return model_class(DeepseekV3Config(**sizes)).eval()


def generate(model: Any, prompts: Tensor, new_tokens: int) -> tuple[Tensor, Tensor]:
    """Greedily, through libmla. Returns the tokens that the model was given, and their logits."""
    batch, length = prompts.shape
    pages = batch * -(-(length + new_tokens) // PAGE_SIZE)
    page_table = torch.randperm(pages, dtype=torch.int32).view(batch, -1).to(prompts.device)
    for layer in model.model.layers:
        layer.self_attn = Attention(layer.self_attn, pages)

    tokens, logits, start = [prompts], [], 0
    for _ in range(new_tokens):
        step = Step(page_table, start, tokens[-1].shape[1])
        result = model(tokens[-1], position_ids=step.positions[None], use_cache=False, step=step)
        start += len(step.positions)
        logits.append(result.logits)
        tokens.append(result.logits[:, -1:].argmax(-1))
    return torch.cat(tokens[:-1], 1), torch.cat(logits, 1)


@torch.inference_mode()
def compare(device: str, dtype: torch.dtype) -> tuple[float, float]:
    """The worst position's relative error in its logits: libmla's, and the stock model's."""
    stock = make_model().to(device, dtype)
    tokens, logits = generate(copy.deepcopy(stock), torch.randint(1000, (3, 45)).to(device), 24)
    stock_logits = stock(tokens).logits
    exact = stock.float()(tokens).logits

    def error(found: Tensor) -> float:
        return float(((found - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2))).max())

    return error(logits), error(stock_logits)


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
