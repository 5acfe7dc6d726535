"""llama-server gives the same log-probabilities with libmla as without, in several slots at once."""

import contextlib
import json
import random
import socket
import subprocess
import time
import urllib.error
import urllib.request

import pytest

pytest.importorskip("gguf")
from deepseek2 import VOCABULARY, write_model

STEPS = 6


def ask(port, path, body=None):
    url, data = f"http://127.0.0.1:{port}/{path}", body and json.dumps(body).encode()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, data, 300) as reply:
        return json.load(reply)


@contextlib.contextmanager
def serving(llama_cpp, model, options, with_libmla):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [llama_cpp.programs / "llama-server", "-m", model, "-v", "--offline"]
    command += ["--device", "MLA"] if with_libmla else []
    command += ["--host", "127.0.0.1", "--port", str(port), "-c", "4096", "-np", "4", *options]
    log = model.with_suffix(".log")
    with log.open("w") as output:
        server = subprocess.Popen(
            command, env=llama_cpp.environment(with_libmla), stdout=output, stderr=output
        )
    try:
        while server.poll() is None:
            with contextlib.suppress(urllib.error.URLError):
                ask(port, "health")
                break
            time.sleep(0.1)
        assert server.poll() is None, log.read_text()[-4000:]
        start = len(log.read_text())
        yield port
    finally:
        server.terminate()
        server.wait()
    assert (": MLA # " in log.read_text()[start:]) == with_libmla


def complete(port):
    """For each prompt and step, the chosen token and every token's log-probability."""
    draw = random.Random(0)
    prompts = [draw.choices(range(3, VOCABULARY), k=length) for length in (900, 40, 300, 601)]
    body = {
        "prompt": prompts,
        "n_predict": STEPS,
        "n_probs": VOCABULARY,
        "temperature": 0,
        "ignore_eos": True,
    }
    answers = sorted(ask(port, "completion", body), key=lambda answer: answer["index"])
    return [
        [
            (step["id"], {top["id"]: top["logprob"] for top in step["top_logprobs"]})
            for step in answer["completion_probabilities"]
        ]
        for answer in answers
    ]


# With a q8_0 cache, llama.cpp's own attention rounds the queries to 8 bits.
@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ("-ngl 0 -fa on --kv-unified", 0.01),
        ("-ngl 0 -fa on --no-kv-unified", 0.01),
        ("-ngl 0 -fa on --kv-unified -ctk q8_0 -ctv q8_0", 0.15),
        ("--kv-unified", 0.01),  # with the layers on the device, llama.cpp passes lists of rows
    ],
)
def test_deepseek2_gives_the_same_log_probabilities(llama_cpp, tmp_path, options, limit):
    write_model(model := tmp_path / "model.gguf")
    with serving(llama_cpp, model, options.split(), True) as port:
        ours = complete(port)
    with serving(llama_cpp, model, options.split(), False) as port:
        stock = complete(port)
    errors = []
    for our_steps, stock_steps in zip(ours, stock, strict=True):
        for (token, found), (stock_token, wanted) in zip(our_steps, stock_steps, strict=True):
            errors.append(max(abs(found[each] - wanted[each]) for each in wanted))
            # After a near-tie, the two continue different texts.
            if token != stock_token:
                break
    print(f"{options}: {max(errors):.4f} over {len(errors)} steps")
    assert len(errors) > 2 * STEPS
    assert max(errors) < limit
