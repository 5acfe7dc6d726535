"""SGLang on libmla, through its own scheduler, chunked prefill and radix cache."""

import pytest

pytest.importorskip("transformers")
from conftest import EngineError
from models import LIMIT


@pytest.mark.parametrize("name", ["v3", "v32"])
def test_log_probabilities(serve, name):
    assert serve("sglang", name) < LIMIT


def test_a_planted_fault_shows(serve):
    assert serve("sglang", "v3", "lengths", page_size=1) > LIMIT


def test_an_unsupported_setting_is_named_at_start_up(serve):
    with pytest.raises(EngineError, match="does not support different back ends"):
        serve("sglang", "v3", prefill_attention_backend="torch_native")
