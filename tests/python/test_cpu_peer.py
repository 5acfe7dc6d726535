"""docs/cpu_peer.py on a small workload. No speed is judged."""

import importlib.util
from pathlib import Path

import pytest

pytest.importorskip("torch")


@pytest.fixture
def script():
    path = Path(__file__).parents[2] / "docs" / "cpu_peer.py"
    spec = importlib.util.spec_from_file_location("cpu_peer", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.ROTATED_BYTES = 1e6
    module.WARM_SECONDS = 0
    module.WORKLOADS = {"ragged": (4, [70, 1, 130])}
    return module


def test_it_prints_a_time_for_every_form(script, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["cpu_peer.py", "--turns", "1"])
    script.main()
    header, _, row = (
        line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]
    )
    assert header[1:-1] == ["libmla", *script.PEERS]
    assert len(row) == len(header)
    assert row[0] == "ragged"
    assert all(float(ms) > 0 for ms in row[1:-1])


def test_it_times_no_form_whose_result_differs(script):
    script.PEERS["unscaled"] = script.by_requests(lambda q, k: (q @ k.T).softmax(-1) @ k[:, :512])
    with pytest.raises(SystemExit, match="libmla and unscaled give different results"):
        script.measure(4, [70], turns=1)
