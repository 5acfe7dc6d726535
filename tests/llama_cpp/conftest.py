"""These tests are of libggml-mla.so in an unmodified llama.cpp."""

import os
import subprocess
from pathlib import Path

import pytest


class LlamaCpp:
    def __init__(self, source, programs, back_end):
        self.source, self.programs, self.back_end = source, programs, back_end

    def environment(self, with_libmla):
        """With libmla, a verbose program lists which back end has each part of its graphs."""
        added = {"GGML_BACKEND_PATH": str(self.back_end), "GGML_SCHED_DEBUG": "1"}
        return os.environ | (added if with_libmla else {})

    def run(self, program, *arguments, with_libmla=True):
        done = subprocess.run(
            [self.programs / program, *map(str, arguments)],
            env=self.environment(with_libmla),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=1200,
            check=False,
        )
        assert done.returncode == 0, done.stdout[-4000:]
        return done.stdout


@pytest.fixture(scope="session")
def llama_cpp():
    names = ["MLA_LLAMA_CPP", "MLA_LLAMA_CPP_PROGRAMS", "MLA_GGML_BACK_END"]
    if not all(map(os.environ.get, names)):
        pytest.skip(f"needs {', '.join(names)}")
    return LlamaCpp(*(Path(os.environ[name]).resolve() for name in names))
