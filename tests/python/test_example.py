import runpy
import sys

import numpy as np
import pytest


@pytest.fixture
def expert_load(repository, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["expert_load.py", *map(str, arguments)])
        runpy.run_path(str(repository / "examples" / "expert_load.py"), run_name="__main__")

    return run


def test_draws_the_load_and_counts_the_padding(expert_load, tmp_path, capsys):
    np.save(tmp_path / "logits.npy", np.tile(np.arange(128.0), (3, 1)))  # the same 8 experts
    expert_load("--logits", tmp_path / "logits.npy", "--align", 4, "--out", tmp_path / "load.png")
    printed = capsys.readouterr().out
    assert "24 rows hold tokens; the busiest expert has 3." in printed
    assert "8 rows are padding: 25.0% of all." in printed
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")


def test_refuses_another_models_logits(expert_load, tmp_path):
    np.save(tmp_path / "logits.npy", np.zeros((3, 64)))
    with pytest.raises(SystemExit, match="is 128, but logits has 64 experts"):
        expert_load("--logits", tmp_path / "logits.npy", "--out", tmp_path / "load.png")


def test_routes_real_logits_only_with_the_models_bias(expert_load, repository, tmp_path, capsys):
    np.save(tmp_path / "logits.npy", np.random.default_rng(0).normal(size=(5, 256)))
    np.save(tmp_path / "bias.npy", 9.0 * (np.arange(256) == 7))
    model = repository / "tests/cases/routers/deepseek-v3"
    arguments = ["--model", model, "--logits", tmp_path / "logits.npy", "--out", tmp_path / "a.png"]
    with pytest.raises(SystemExit, match="bias: is missing"):
        expert_load(*arguments)
    expert_load(*arguments, "--bias", tmp_path / "bias.npy")
    assert "the busiest expert has 5." in capsys.readouterr().out
