"""vLLM's CPU worker, with PyTorch in place of the compiled functions that it calls."""

from itertools import pairwise

import probes
import torch
from libmla_integrations.vllm import sharded_select
from triton.runtime.interpreter import InterpreterBuilder
from vllm import _custom_ops
from vllm.distributed import get_dcp_group
from vllm.v1.attention.ops import dcp
from vllm.v1.worker.cpu_worker import CPUWorker


def gather_rows(src_cache, dst, block_table, cu_seq_lens, batch_size, seq_starts):
    for pages, start, (first, end) in zip(
        block_table, seq_starts, pairwise(cu_seq_lens), strict=False
    ):
        dst[first:end] = src_cache[pages].flatten(0, 1)[start : start + end - first]


def weigh_rank(out, lses, rank, *_, **__):
    """Scales a rank's output by its share of the softmax, so that the ranks' outputs add up."""
    lse = lses.logsumexp(0)
    return (out * (lses[rank] - lse).exp().nan_to_num(0)[..., None]).to(out.dtype), lse


def taking_integer_masks(load):
    """Triton's interpreter makes a mask of int32 from a scalar comparison, and then refuses it."""

    def run(builder, pointers, mask, *rest):
        mask.data = mask.data.astype(bool)
        return load(builder, pointers, mask, *rest)

    return run


def recording_ranks(select):
    """Records the lists that the ranks choose together, when keys are dealt one at a time."""

    def run(q, weights, cache, lists, metadata, *rest, **options):
        select(q, weights, cache, lists, metadata, *rest, **options)
        group = get_dcp_group()
        whole = group.all_gather(lists * group.world_size + group.rank_in_group, dim=1)
        for seen, chosen in zip(sharded_select.locate_tokens(metadata)[1], whole, strict=True):
            probes.record(int(seen) - 1, chosen[chosen >= 0])

    return run


class NoExperts(torch.nn.Module):
    is_fused_shared_expert_enabled = False

    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, x, input_ids):
        return torch.zeros_like(x)


def unrotate(out, positions, cos_sin, d_rope):
    pairs = torch.view_as_complex(out[..., -d_rope:].float().unflatten(-1, (-1, 2)))
    turned = pairs * torch.complex(*cos_sin[positions, None].float().chunk(2, -1)).conj()
    return torch.cat([out[..., :-d_rope], torch.view_as_real(turned).flatten(-2)], -1)


def join_streams(streams, weight, scale, base, norm_epsilon, epsilon):
    flat = streams.flatten(1).float()
    logits = torch.nn.functional.rms_norm(flat, flat.shape[1:], eps=norm_epsilon) @ weight.T
    shares = torch.sigmoid(logits * scale + base) + epsilon
    return (shares[..., None] * streams).sum(1).to(streams.dtype)


def stand_in_for_v4():
    from vllm import _cpu_ops
    from vllm.models.deepseek_v4.cpu import model

    model.DeepseekV4MoE = NoExperts
    for mixer in (model.MHCPreOp, model.MHCPostOp, model.MHCFusedPostPreOp):
        mixer.forward_cpu = mixer.forward_native
    model.HCHeadOp.forward_cpu = staticmethod(join_streams)
    torch.ops._C.convert_weight_packed = lambda weight: weight
    _cpu_ops.bmm_cpu = lambda out, x, weight, *_: torch.bmm(x, weight.mT, out=out)
    _cpu_ops.inverse_gptj_rope_o_proj_cpu = unrotate


class Worker(CPUWorker):
    def __init__(self, *args, **options):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        _custom_ops.cp_gather_cache = gather_rows
        InterpreterBuilder.create_masked_load = taking_integer_masks(
            InterpreterBuilder.create_masked_load
        )
        dcp.correct_attn_out = weigh_rank
        sharded_select.select_across_ranks = recording_ranks(sharded_select.select_across_ranks)
        probes.install()
        super().__init__(*args, **options)
        if self.model_config.hf_config.model_type == "deepseek_v4":
            stand_in_for_v4()
