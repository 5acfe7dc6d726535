"""The sparse attention layers of five models, with libmla for everything but their projections.

Each layer is called with a step and its tokens' hidden states. It returns its output, and the lists
that its indexer chose. `formats` names the formats of its caches.
"""

import torch
from libmla import tensors

PAGE_SIZE, REQUEST_PAGES, RING_SPARE = 16, 20, 3
TOKEN_BYTES = {
    "fp8_656": 656,
    "fp8_584": 584,
    "fp8_528": 528,
    "fp8_528_f32": 528,
    "fp4_288": 288,
    "fp8_132": 132,
    "fp4_68": 68,
}


class Step:
    """The new tokens of each request, after those that it already has."""

    def __init__(self, cached, counts):
        batch, self.counts = len(counts), counts
        self.positions = torch.cat(
            [torch.arange(n) + old for old, n in zip(cached, counts, strict=True)]
        )
        self.requests = torch.arange(batch).repeat_interleave(torch.tensor(counts))
        self.q_offsets = torch.tensor([0, *counts]).cumsum(0).int()
        self.kv_lens = (torch.tensor(cached) + torch.tensor(counts)).int()
        self.page_table = (
            torch.arange(batch * REQUEST_PAGES).flip(0).view(-1, batch).T.int().contiguous()
        )
        self.keys = {
            "q_offsets": self.q_offsets,
            "page_table": self.page_table,
            "kv_lens": self.kv_lens,
        }
        self.attend = tensors.decode if max(counts) == 1 else tensors.prefill

    def slots(self, ratio=1):
        """Every cache has the same page table, whether it holds tokens or groups of them."""
        entries = self.positions // ratio
        return (
            self.page_table[self.requests, entries // PAGE_SIZE] * PAGE_SIZE + entries % PAGE_SIZE
        )


def make_cache(name, width, batch):
    """The options that name a cache, which starts as NaN."""
    row = TOKEN_BYTES.get(name, 2 * width)
    data = torch.full((batch * REQUEST_PAGES, PAGE_SIZE, row), 0xFF, dtype=torch.uint8)
    return {"cache": data.view(torch.bfloat16) if name == "bf16" else data, "cache_format": name}


def as_second(cache):
    return {f"second_{name}": value for name, value in cache.items()}


def rope_table(frequencies):
    angles = torch.arange(PAGE_SIZE * REQUEST_PAGES)[:, None] * frequencies.double()
    return torch.cat([angles.cos(), angles.sin()], 1).float()


def rms(module):
    return {
        "norm": "rms",
        "norm_weight": getattr(module, "weight", None),
        "epsilon": module.variance_epsilon,
    }


def layer_norm(module):
    return {
        "norm": "layer",
        "norm_weight": module.weight,
        "norm_bias": module.bias,
        "epsilon": module.eps,
    }


class Pool:
    """The options of a gated pool, whose state it holds."""

    def __init__(self, batch, ratio, row, bias=None, overlap=False):
        state = torch.full((batch, ratio * (1 + overlap) + RING_SPARE, 2, row), torch.nan)
        self.options = {"ratio": ratio, "gate_bias": bias, "overlap": overlap, "state": state}
        self.options["state_indices"] = torch.arange(batch).flip(0).int()

    def __call__(self, step, gates):
        return self.options | {"gates": gates, "q_offsets": step.q_offsets}


def select(step, q, head_weights, cache, topk, transform, **options):
    """Takes the index queries through `transform` into the format of the keys, and lists the best."""
    codes = {"bf16": torch.bfloat16, "fp8_132": torch.float8_e4m3fn, "fp4_68": torch.uint8}
    q, scales, weights = tensors.prepare(
        q.view(len(q), -1, 128),
        out_dtype=codes[cache["cache_format"]],
        head_weights=head_weights,
        head_factor=q.shape[1] ** -0.5,
        **transform,
    )
    return tensors.select(
        q,
        weights,
        topk=topk,
        q_scales=scales,
        causal=True,
        by_position=True,
        **cache,
        **step.keys,
        **options,
    )


class LatentLayer:
    """DeepSeek V3.2, glm_moe_dsa and glm5_next, over the weights of transformers' attention module.

    The last has no RoPE, and pools its index keys.
    """

    def __init__(self, attention, batch, formats, frequencies=None, index_halves=False):
        self.module, self.index_halves = attention, index_halves
        self.table = None if frequencies is None else rope_table(frequencies)
        self.cache = make_cache(formats[0], 512 + attention.qk_rope_head_dim, batch)
        self.index_cache = make_cache(formats[1], 128, batch)
        if frequencies is None:
            indexer = attention.indexer
            self.pool = Pool(batch, indexer.index_kpool, 128, indexer.index_kpool_compress_ape)

    def choose(self, step, x, latent_q):
        indexer, transform = self.module.indexer, {"hadamard": 128}
        keys, norm = indexer.wk(x), layer_norm(indexer.k_norm)
        if self.table is not None:
            transform |= {
                "positions": step.positions,
                "cos_sin": self.table,
                "rope_first": True,
                "rope_halves": self.index_halves,
            }
            tensors.prepare(keys, **norm, **transform, **self.index_cache, slots=step.slots())
            choice = {"topk": indexer.index_topk}
        else:
            ratio, pool = (
                indexer.index_kpool,
                self.pool(step, x @ indexer.index_kpool_compress_gate.T),
            )
            keys = tensors.prepare(keys, **norm).out
            tensors.prepare(
                keys,
                positions=step.positions,
                **pool,
                **transform,
                **self.index_cache,
                slots=step.slots(ratio),
            )
            choice = {"topk": indexer.index_topk // ratio, "ratio": ratio, "expand": "with_tail"}
        q, weights = indexer.wq_b(latent_q), indexer.weights_proj(x)
        return select(step, q, weights, self.index_cache, transform=transform, **choice)

    def __call__(self, step, x):
        m = self.module
        rope = {"positions": step.positions, "cos_sin": self.table}
        latent_q = tensors.prepare(m.q_a_proj(x), **rms(m.q_a_layernorm)).out
        tensors.prepare(
            m.kv_a_proj_with_mqa(x),
            **rms(m.kv_a_layernorm),
            **rope,
            **self.cache,
            slots=step.slots(),
        )
        lists, counts = self.choose(step, x, latent_q)

        q = m.q_b_proj(latent_q).view(len(x), m.num_heads, -1)
        q, q_rope = q.split([m.qk_nope_head_dim, m.qk_rope_head_dim], -1)
        q_rope = (
            None
            if self.table is None
            else tensors.prepare(q_rope, **rope, out_dtype=torch.bfloat16).out
        )
        to_keys, to_values = m.kv_b_proj.weight.view(m.num_heads, -1, 512).split(
            [m.qk_nope_head_dim, m.v_head_dim], 1
        )
        out, _ = step.attend(
            torch.einsum("thd,hdl->thl", q, to_keys).bfloat16(),
            q_rope=q_rope,
            softmax_scale=m.scaling,
            indices=lists,
            topk_lengths=counts,
            by_position=True,
            **self.cache,
            **step.keys,
        )
        return m.o_proj(torch.einsum("thl,hdl->thd", out.float(), to_values).flatten(1)), lists


def attend_in_window(step, q, window, size, sinks, entries=None, ratio=1, chosen=None):
    """One softmax over the window and the compressed entries: those chosen, or all that are visible."""
    options = {}
    if entries is not None:
        options = as_second(
            {**entries, "page_table": step.page_table, "kv_lens": step.kv_lens // ratio}
        )
        if chosen is None:
            options["second_ratio"] = ratio
        else:
            options |= as_second(
                {"indices": chosen[0], "topk_lengths": chosen[1], "by_position": True}
            )
    return step.attend(
        q, window_left=size - 1, causal=True, sinks=sinks, **window, **step.keys, **options
    )[0]


class V4Layer:
    """Over the weights of transformers' attention module, at any ratio."""

    def __init__(self, attention, batch, formats, frequencies):
        self.module, self.table = attention, rope_table(frequencies)
        self.window, self.entries = (make_cache(formats[0], 512, batch) for _ in range(2))
        self.index_cache = make_cache(formats[1], 128, batch)
        compressors = [attention.compressor, getattr(attention.compressor, "indexer", None)]
        self.pools = {
            each: Pool(
                batch, *each.position_bias.shape, each.position_bias, each.compress_rate == 4
            )
            for each in compressors
            if each is not None
        }

    def compress(self, compressor, step, x, **options):
        pool, slots = (
            self.pools[compressor](step, compressor.gate_proj(x)),
            step.slots(compressor.compress_rate),
        )
        tensors.prepare(
            compressor.kv_proj(x), **pool, **rms(compressor.kv_norm), slots=slots, **options
        )

    def __call__(self, step, x):
        m, second, chosen = self.module, {}, None
        rope = {"positions": step.positions, "cos_sin": self.table}
        latent_q = tensors.prepare(m.q_a_proj(x), **rms(m.q_a_norm)).out
        tensors.prepare(m.kv_proj(x), **rms(m.kv_norm), **rope, **self.window, slots=step.slots())
        if m.compressor is not None:
            self.compress(m.compressor, step, x, **rope, **self.entries)
            if (indexer := m.compressor.indexer) is not None:
                transform = rope | {"hadamard": 128}
                self.compress(indexer, step, x, **transform, **self.index_cache)
                q, weights = indexer.q_b_proj(latent_q), indexer.scorer.weights_proj(x)
                chosen = select(
                    step, q, weights, self.index_cache, indexer.index_topk, transform, ratio=4
                )
            second = {
                "entries": self.entries,
                "ratio": m.compressor.compress_rate,
                "chosen": chosen,
            }

        q = m.q_b_proj(latent_q).view(len(x), -1, 512)
        q = tensors.prepare(q, **rms(m.q_b_norm), **rope, out_dtype=torch.bfloat16).out
        out = attend_in_window(step, q, self.window, m.sliding_window, m.sinks, **second)
        out = tensors.prepare(out, **rope, inverse=True, out_dtype=torch.float32).out
        out = m.o_b_proj(m.o_a_proj(out.view(len(x), m.config.o_groups, -1)).flatten(1))
        return out, None if chosen is None else chosen[0]


class V41Layers:
    """A layer that compresses and picks candidate blocks, and a later one that selects inside those.

    `w` is from v41_reference.py. Each layer's output is the attention's, after the inverse RoPE.
    """

    def __init__(self, w, batch):
        self.w, self.table = w, rope_table(w.frequencies)
        self.windows = [make_cache("fp8_528", 512, batch) for _ in w.layers]
        self.entries, self.index_cache = (
            make_cache("fp4_288", 512, batch),
            make_cache("fp4_68", 128, batch),
        )
        self.pool = Pool(batch, w.ratio, 512)

    def __call__(self, step, x):
        w, results = self.w, []
        rope = {"positions": step.positions, "cos_sin": self.table}
        norm = {"norm": "rms", "epsilon": 1e-20}
        pool = self.pool(step, x @ w.gate) if w.ratio > 1 else {}
        latent = tensors.prepare(
            x @ w.value, positions=step.positions, **pool, **norm, norm_weight=w.latent_norm
        ).out
        entry = rope | {"ratio": w.ratio, "slots": step.slots(w.ratio)}
        tensors.prepare(
            latent @ w.index_key, **norm, norm_weight=w.index_norm, **entry, **self.index_cache
        )
        tensors.prepare(latent, **entry, **self.entries)

        blocks = torch.empty(len(x), w.blocks, dtype=torch.int32)
        for own, window, role in zip(
            w.layers, self.windows, ["best_blocks", "candidates"], strict=True
        ):
            latent_q = tensors.prepare(x @ own.q_a, **norm, norm_weight=own.q_norm).out
            tensors.prepare(
                x @ own.kv,
                **norm,
                norm_weight=own.kv_norm,
                **rope,
                amax_floor=1e-4,
                **window,
                slots=step.slots(),
            )
            levels = {"ratio": w.ratio, "block_size": w.block_size, role: blocks}
            chosen = select(
                step,
                latent_q @ own.index_q,
                x @ own.index_weights,
                self.index_cache,
                w.topk,
                rope,
                **levels,
            )
            q = tensors.prepare(
                (latent_q @ own.q_b).view(len(x), -1, 512), **rope, out_dtype=torch.bfloat16
            ).out
            out = attend_in_window(
                step, q, window, w.window, own.sinks, self.entries, w.ratio, chosen
            )
            results += [
                tensors.prepare(out, **rope, inverse=True, out_dtype=torch.float32).out,
                chosen[0],
            ]
        return *results, blocks
