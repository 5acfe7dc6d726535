"""Answers the prompts of a folder's job.json with vLLM, and writes answers.json."""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    settings = {
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "max_model_len": 512,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
        "block_size": 64,
        "kv_cache_memory_bytes": 16 << 20,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
    }
    engine = LLM(job["model"], **settings | job["settings"])
    sampling = SamplingParams(
        max_tokens=6, temperature=0, logprobs=10, ignore_eos=True, detokenize=False
    )
    results = engine.generate([{"prompt_token_ids": x} for x in job["prompts"]], sampling)
    assert any(result.num_cached_tokens for result in results)
    answers = []
    for prompt, result in zip(job["prompts"], results, strict=True):
        tops = [[(t, x.logprob) for t, x in top.items()] for top in result.outputs[0].logprobs]
        answers.append((prompt, list(result.outputs[0].token_ids), tops))
    (folder / "answers.json").write_text(json.dumps(answers))
