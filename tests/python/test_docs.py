"""The Python in the docs runs as it is written."""

import functools
import re

import numpy as np
import plain_moe
import pytest
import torch
import torch.distributed as dist
from small_models import small_model

import moed

pytest_plugins = ["client_fixtures"]


@pytest.fixture
def run_page(repository):
    def run(page, address="", **names):
        text = (repository / "docs" / page).read_text().replace("unix:/run/moed/moed.sock", address)
        for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            exec(block, names)
        return names

    return run


def test_python(run_page, repository, monkeypatch):
    monkeypatch.chdir(repository)
    page = run_page("python.md")
    assert page["answer"].shape == page["summed"].shape == page["tokens"].shape
    x, matrices, ids = page["x"], page["matrices"], page["rows"].ids
    want = np.einsum("tk,th,tkhn->tn", page["rows"].weights[:4], x[:4], matrices[ids[:4]])
    np.testing.assert_allclose(page["out"][:4], want, atol=1e-3)
    assert page["load"].tolist() == page["fp8"].counts.tolist()


def test_pytorch(run_page, serve_model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    small_model("mixtral").save_pretrained(tmp_path)
    address = serve_model(tmp_path).unix
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        page = run_page("pytorch.md", address, checkpoint=tmp_path, local_experts=[torch.tanh] * 8)
    finally:
        dist.destroy_process_group()
    assert len(page["swapped"]) == 2
    prompt = page["generated"][:, :3]
    assert torch.equal(page["generated"], page["model"].generate(prompt, max_new_tokens=8))
    torch.testing.assert_close(page["out"], page["layer"](page["x"], page["logits"]))


def test_grouped_mm_recipe(run_page, device):
    x, w = torch.randn(9, 32).to(device, torch.bfloat16), torch.randn(4, 32, 16, device=device)
    ids, weights = plain_moe.random_ids(9, 4, 2, device), torch.rand(9, 2, device=device)
    given = {"x": x, "ids": ids, "weights": weights, "w": w.bfloat16(), "experts": 4}
    out = run_page("gemms.md", moed=moed, torch=torch, **given)["out"]
    want = torch.einsum("tk,th,tkhn->tn", weights, x.float(), w[ids])
    torch.testing.assert_close(out.float(), want, rtol=0.02, atol=0.1)
