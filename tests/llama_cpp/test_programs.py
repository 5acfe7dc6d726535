"""llama.cpp's own checks of a back end, and a trained model's perplexity."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_backend_ops_passes_every_accepted_case(llama_cpp):
    output = llama_cpp.run("test-backend-ops", "-b", "MLA", "-o", "FLASH_ATTN_EXT")
    passed, accepted = map(int, re.findall(r"(\d+)/(\d+) tests passed", output)[0])
    print(f"{passed} of {accepted} accepted cases")
    assert passed == accepted > 100


def test_perplexity_is_that_of_stock(llama_cpp, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    weights = hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    model, converter = tmp_path / "model.gguf", llama_cpp.source / "convert_hf_to_gguf.py"
    subprocess.run(
        [sys.executable, converter, weights, "--outtype", "f16", "--outfile", model], check=True
    )
    text = llama_cpp.source / "CONTRIBUTING.md"
    arguments = ["-m", model, "-f", text, "-c", 1024, "-b", 1024, "--chunks", 2, "-fa", "on", "-v"]
    outputs = [
        llama_cpp.run("llama-perplexity", *arguments, "--device", "MLA", "-ngl", 0),
        llama_cpp.run("llama-perplexity", *arguments, with_libmla=False),
    ]
    ours, stock = (float(re.findall(r"PPL = (\S+)", output)[-1]) for output in outputs)
    print(f"perplexity {ours}, and {stock} without libmla")
    assert ": MLA # " in outputs[0].partition("calculating perplexity")[2]
    assert ours == pytest.approx(stock, rel=0.002)


@pytest.mark.parametrize("topk", ["0", "30"])
def test_the_benchmark_prints_a_row_whose_paths_agree(llama_cpp, topk):
    command = [sys.executable, ROOT / "docs/ggml_peer.py", llama_cpp.programs, llama_cpp.back_end]
    command += ["--tokens", "64", "--heads", "2", "--keys", "256", "--seconds", "0", "--topk", topk]
    row = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[
        -1
    ]
    assert 0 < float(row.split("|")[-2]) < 6e-4
