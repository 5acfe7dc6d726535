#!/usr/bin/env python3
"""Writes a deepseek2 GGUF of two dense layers, with random weights and the true attention widths."""

import sys

import gguf
import numpy as np

VOCABULARY, HIDDEN, Q_RANK = 512, 512, 256
LATENT, ROPE, HEAD = 512, 64, 128


def write_model(path, heads=16):
    writer = gguf.GGUFWriter(path, "deepseek2")
    sizes = {
        "block_count": 2,
        "leading_dense_block_count": 2,
        "context_length": 65536,
        "embedding_length": HIDDEN,
        "feed_forward_length": HIDDEN,
        "expert_feed_forward_length": HIDDEN,
        "expert_shared_count": 0,
        "rope.dimension_count": ROPE,
        "attention.head_count": heads,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": Q_RANK,
        "attention.kv_lora_rank": LATENT,
        "attention.key_length": LATENT + ROPE,
        "attention.value_length": LATENT,
        "attention.key_length_mla": HEAD + ROPE,
        "attention.value_length_mla": HEAD,
    }
    for name, size in sizes.items():
        writer.add_uint32(f"deepseek2.{name}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{token}" for token in range(VOCABULARY)])

    random = np.random.default_rng(0)

    def add(name, *shape, gain=1.0):
        """A norm's weights are ones, and a matrix keeps its input's variance, times `gain`."""
        values = random.standard_normal(shape) / shape[-1] ** 0.5 if shape[1:] else np.ones(shape)
        writer.add_tensor(f"{name}.weight", (gain * values).astype(np.float32))

    add("token_embd", VOCABULARY, HIDDEN)
    add("output_norm", HIDDEN)
    add("output", VOCABULARY, HIDDEN)
    for block in ("blk.0", "blk.1"):
        add(f"{block}.attn_norm", HIDDEN)
        add(f"{block}.attn_q_a", Q_RANK, HIDDEN)
        add(f"{block}.attn_q_a_norm", Q_RANK)
        # The logits then have a standard deviation of about 2.5.
        add(f"{block}.attn_q_b", heads * (HEAD + ROPE), Q_RANK, gain=2.5)
        add(f"{block}.attn_kv_a_mqa", LATENT + ROPE, HIDDEN)
        add(f"{block}.attn_kv_a_norm", LATENT)
        add(f"{block}.attn_k_b", heads, LATENT, HEAD, gain=0.5)
        add(f"{block}.attn_v_b", heads, HEAD, LATENT)
        add(f"{block}.attn_output", HIDDEN, heads * HEAD)
        add(f"{block}.ffn_norm", HIDDEN)
        for name in ("gate", "up", "down"):
            add(f"{block}.ffn_{name}", HIDDEN, HIDDEN)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write_model(sys.argv[1], int(sys.argv[2]))
