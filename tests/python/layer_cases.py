"""The seeded checkpoints in tests/cases/layers, with transformers' answers for layer 1."""

from pathlib import Path

from safetensors.torch import load_file

FOLDER = Path(__file__).parents[1] / "cases" / "layers"
TOLERANCES = {
    "deepseek-v3-fp8": 7e-2,
    "gpt-oss-mxfp4": 2e-2,
    "granite": 1e-2,
    "mixtral": 1e-2,
    "qwen3-moe": 1e-2,
}


def model_of(case):
    return FOLDER / case / "model"


def tokens_of(case, device="cpu"):
    return load_file(FOLDER / case / "in.safetensors")["x"].to(device)


def relative_error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return float((got - want).norm() / want.norm())


def assert_answers(case, got):
    want = load_file(FOLDER / case / "want.safetensors")["x"]
    assert relative_error(got, want) < TOLERANCES[case]
