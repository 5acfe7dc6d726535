"""examples/deepseek_v3.py against the stock model."""

import runpy
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
compare = runpy.run_path(f"{Path(__file__).parents[2]}/examples/deepseek_v3.py")["compare"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_logits_are_as_near_to_float32s_as_the_stock_models(device, dtype):
    ours, stock = compare(device, dtype)
    assert ours < 1.5 * stock < 0.1
