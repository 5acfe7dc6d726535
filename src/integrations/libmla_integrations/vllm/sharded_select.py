"""Token selection with decode context parallelism, where each rank holds a share of the keys."""

from __future__ import annotations

from typing import Any

import torch
from libmla import tensors
from torch import Tensor
from vllm.distributed import get_dcp_group

# Tokens are scored in chunks, so that their scores take no more than this.
_MOST_SCORE_BYTES = 256 << 20


def locate_tokens(metadata: Any) -> tuple[Tensor, Tensor]:
    """Each token's request, and the keys of all ranks that it sees. Padding sees none."""
    ends = metadata.query_start_loc[1 : metadata.num_reqs + 1]
    tokens = torch.arange(metadata.num_actual_tokens, dtype=torch.int32, device=ends.device)
    requests = torch.searchsorted(ends, tokens, right=True).clamp(max=len(ends) - 1)
    later = ends[requests] - 1 - tokens
    return requests, torch.where(later < 0, 0, metadata.decode.dcp_tot_seq_lens[requests] - later)


def select_across_ranks(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    lists: Tensor,
    metadata: Any,
    run: int,
    **options: Any,
) -> None:
    """Lists this rank's positions among each token's best keys, with holes for the other ranks'.

    The keys were dealt to the ranks `run` at a time. Each rank finds its own best, and all then
    choose from the same candidates.
    """
    group, table, topk = get_dcp_group(), metadata.decode.block_table, lists.shape[1]
    rank, round_size = group.rank_in_group, group.world_size * run
    requests, seen = locate_tokens(metadata)
    own_seen = seen // round_size * run + (seen % round_size - rank * run).clamp(0, run)
    room = options.pop("max_kv_len") or table.shape[1] * cache.shape[1]
    chunk = max(_MOST_SCORE_BYTES // (4 * room), 1)
    for first in range(0, len(q), chunk):
        own = slice(first, first + chunk)
        scores = weights.new_empty(len(q[own]), room)
        # Each token has its own number of keys here, so it is a request of its own.
        keys = {"page_table": table[requests[own]], "kv_lens": own_seen[own]}
        best, _ = tensors.select(
            q[own], weights[own], cache, topk, scores=scores, **keys, **options
        )
        candidates = scores.gather(1, best.clamp(min=0).long()).masked_fill(best < 0, -torch.inf)
        chosen = tensors.topk(group.all_gather(candidates, dim=1), topk)[0] - rank * topk
        is_own = (chosen >= 0) & (chosen < topk)
        lists[own] = torch.where(is_own, best.gather(1, chosen.clamp(0, topk - 1).long()), -1)
