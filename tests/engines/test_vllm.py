"""vLLM on libmla, through its own scheduler, chunked prefill and prefix cache."""

import pytest

pytest.importorskip("transformers")
from conftest import EngineError
from models import LIMIT

BACKENDS = {"v3": "LIBMLA", "v32": "LIBMLA_SPARSE"}
GUESSING = {"method": "mtp", "num_speculative_tokens": 2}


@pytest.fixture
def vllm(serve):
    return lambda name, **more: serve("vllm", name, **{"attention_backend": BACKENDS[name]} | more)


@pytest.fixture
def v4(serve):
    settings = {
        "attention_backend": "LIBMLA_SPARSE",
        "block_size": 256,
        "kv_cache_memory_bytes": 256 << 20,
    }
    return lambda **more: serve("vllm", "v4", **settings | more)


def test_sparse(vllm):
    assert vllm("v32") < LIMIT


def test_dense(vllm):
    assert vllm("v3") < LIMIT


@pytest.mark.parametrize(("name", "cache"), [("v3", "fp8"), ("v32", "fp8_ds_mla")])
def test_speculative_tokens_over_an_fp8_cache(vllm, name, cache):
    assert vllm(name, kv_cache_dtype=cache, speculative_config=GUESSING) < LIMIT


@pytest.mark.parametrize("name", BACKENDS)
def test_two_ranks_share_the_heads_and_the_keys(vllm, name):
    assert vllm(name, tensor_parallel_size=2, decode_context_parallel_size=2) < LIMIT


@pytest.mark.parametrize(("name", "fault"), [("v3", "lengths"), ("v32", "lists")])
def test_a_planted_fault_shows(vllm, name, fault):
    assert vllm(name, fault=fault) > LIMIT


def test_v4_on_two_ranks(v4):
    assert v4(kv_cache_dtype="bfloat16", tensor_parallel_size=2) < LIMIT


def test_v4_over_its_fp8_cache(v4):
    """The reference does not round its keys, and here no other layer dilutes attention's error."""
    assert v4() < 2 * LIMIT < v4(fault="lists")


def test_the_wrong_back_end_is_named_at_start_up(vllm):
    with pytest.raises(EngineError, match="needs --attention-backend LIBMLA_SPARSE"):
        vllm("v32", attention_backend="LIBMLA")
