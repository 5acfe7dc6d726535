"""These tests are of an installed libmla wheel, beside unmodified engines."""

import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent

# The engines run on the CPU, listen on loopback alone, and report nothing.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class EngineError(Exception):
    """Has the end of the engine's output."""


@pytest.fixture
def serve(tmp_path):
    """Runs a model in an engine's own process. Returns the error of its log-probabilities."""

    def serve(engine, name, fault=None, **settings):
        if not find_spec(engine):
            pytest.skip(f"{engine} is not installed")
        from models import largest_error, make_model, make_prompts, save_model

        model = make_model(name)
        save_model(model, tmp_path / "model")
        job = {
            "model": f"{tmp_path}/model",
            "prompts": make_prompts(260 if name == "v4" else 130),
            "settings": settings,
        }
        (tmp_path / "job.json").write_text(json.dumps(job))
        # vLLM finds a platform by an entry point.
        (package := tmp_path / "vllm_cpu-0.dist-info").mkdir(exist_ok=True)
        (package / "METADATA").write_text("Name: vllm-cpu\nVersion: 0\n")
        (package / "entry_points.txt").write_text(
            "[vllm.platform_plugins]\ncpu_test = vllm_cpu:find\n"
        )
        path = [tmp_path, HERE, *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, path))}
        environment.update(PLANTED_FAULT=fault or "", JOB_FOLDER=str(tmp_path))
        log = tmp_path / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, HERE / f"run_{engine}.py", tmp_path],
                env=environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            process.wait(600)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        if process.returncode != 0:
            raise EngineError(log.read_text()[-6000:])
        lists = [
            json.loads(x)
            for file in tmp_path.glob("lists-*")
            for x in file.read_text().splitlines()
        ]
        error = largest_error(model, json.loads((tmp_path / "answers.json").read_text()), lists)
        print(f"{engine} {name} {fault or ''} {settings}: {error:.3f}")
        return error

    return serve
