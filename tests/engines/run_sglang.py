"""Answers the prompts of a folder's job.json with SGLang, and writes answers.json.

SGLang's workers import this file too, so they also get the stand-ins.
"""

import json
import sys
from pathlib import Path

import sglang_cpu

sglang_cpu.install()

if __name__ == "__main__":
    from sglang import Engine

    folder = Path(sys.argv[1])
    job = json.loads((folder / "job.json").read_text())
    settings = {
        "attention_backend": "libmla",
        "device": "cpu",
        "host": "127.0.0.1",
        "skip_tokenizer_init": True,
        "disable_overlap_schedule": True,
        "context_length": 512,
        "max_running_requests": 4,
        "max_total_tokens": 4096,
        "chunked_prefill_size": 192,
        "page_size": 64,
    }
    engine = Engine(model_path=job["model"], **settings | job["settings"])
    sampling = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}
    options = {"sampling_params": sampling, "return_logprob": True, "top_logprobs_num": 10}
    # The later prompts find the first one's keys in the cache.
    batches = (job["prompts"][:1], job["prompts"][1:])
    results = [x for prompts in batches for x in engine.generate(input_ids=prompts, **options)]
    assert any(result["meta_info"]["cached_tokens"] for result in results)
    answers = []
    for prompt, result in zip(job["prompts"], results, strict=True):
        tops = [[(t, x) for x, t, _ in top] for top in result["meta_info"]["output_top_logprobs"]]
        answers.append((prompt, result["output_ids"], tops))
    (folder / "answers.json").write_text(json.dumps(answers))
    engine.shutdown()
