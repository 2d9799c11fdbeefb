"""The seeded checkpoints in tests/cases/layers, with transformers' answers for layer 1."""

import shutil
from pathlib import Path

import numpy as np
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


def tuned_copy(case, folder):
    """A checkpoint with the same shapes, and slightly different weights."""
    copy = shutil.copytree(model_of(case), folder / "tuned", dirs_exist_ok=True)
    for path in copy.glob("*.safetensors"):
        data = np.fromfile(path, np.uint8)
        data[8 + int(data[:8].view("<u8")[0]) :: 2] ^= 1
        data.tofile(path)
    return copy


def tokens_of(case, device="cpu"):
    return load_file(FOLDER / case / "in.safetensors")["x"].to(device)


def relative_error(got, want):
    assert got.shape == want.shape
    got, want = got.detach().cpu().double(), want.detach().cpu().double()
    return float((got - want).norm() / want.norm())


def assert_answers(case, got):
    want = load_file(FOLDER / case / "want.safetensors")["x"]
    assert relative_error(got, want) < TOLERANCES[case]
