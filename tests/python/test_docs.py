"""The manual's examples run as they are written, and its links and flags exist."""

import functools
import re
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from manual import REPOSITORY, Reader, blocks_of, examples_of
from served import PROGRAM

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PAGES = {
    path.name: path for path in sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
}
# Each of these has a test of its own below, except performance.md, whose commands are benchmarks.
APART = {"tutorial.md", "python.md", "pytorch.md", "gemms.md", "performance.md"}


def text_of(page):
    return PAGES[page].read_text()


@pytest.fixture
def reader():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket
        reader = Reader(Path(folder))
        yield reader
        reader.close()


@pytest.mark.parametrize("page", [p for p in PAGES if p not in APART and examples_of(text_of(p))])
def test_examples(reader, page):
    text = text_of(page)
    if "grpcurl " in text and not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not in PATH")
    reader.read(text.replace(GRANITE, "tests/cases/layers/granite/model"))


def test_tutorial(reader):
    try:
        huggingface_hub.snapshot_download(GRANITE)
    except OSError as error:
        pytest.skip(f"the hub is out of reach: {error}")
    assert "answer" in reader.read(text_of("tutorial.md"))


def test_python(reader):
    page = reader.read(text_of("python.md"))
    assert page["answer"].shape == page["summed"].shape == page["tokens"].shape
    x, matrices, ids = page["x"], page["matrices"], page["rows"].ids
    want = np.einsum("tk,th,tkhn->tn", page["rows"].weights[:4], x[:4], matrices[ids[:4]])
    np.testing.assert_allclose(page["combined"][:4], want, atol=1e-3)
    assert page["load"].tolist() == page["fp8"].counts.tolist()


def test_pytorch(reader, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    page = reader.read(text_of("pytorch.md"))
    assert len(page["swapped"]) == 2
    prompt = page["generated"][:, :3]
    assert torch.equal(page["generated"], page["model"].generate(prompt, max_new_tokens=8))
    torch.testing.assert_close(page["out"], page["layer"](page["x"], page["logits"]))


def test_gemms(reader, tmp_path):
    page = reader.read(text_of("gemms.md"))
    x, matrices, rows = page["x"].float(), page["matrices"].float(), page["rows"]
    want = torch.einsum("tk,th,tkhn->tn", rows.weights, x, matrices[rows.ids])
    torch.testing.assert_close(page["combined"].float(), want, rtol=0.02, atol=0.1)

    batch = {"x": torch.randn(9, 256), "logits": torch.randn(9, 8)}
    safetensors.torch.save_file(batch, tmp_path / "batch")
    reader.shell("build/moed &\n")
    command = f"build/moectl dispatch --in={tmp_path}/batch --out=rows"
    for _, recipe in blocks_of(text_of("gemms.md"), "json"):
        reader.shell(f"""{command} --options='{{"router": {{"top_k": 2}}}}' --options='{recipe}'""")


def test_cpp_blocks_are_quoted_from_the_examples():
    sources = "".join(path.read_text() for path in REPOSITORY.glob("examples/*.cc"))
    quoted = [block for page in PAGES for _, block in blocks_of(text_of(page), "cpp")]
    assert quoted
    for block in quoted:
        assert textwrap.indent(block, "  ") in sources


def test_the_reference_has_the_programs_flags():
    def flags_in(text):
        return set(re.findall(r"--[a-z][a-z-]+", text)) - {"--help", "--version"}

    def help_of(*command):
        return subprocess.check_output([*command, "--help"], text=True)

    moectl = Path(PROGRAM).with_name("moectl")
    server, client = text_of("flags.md").split("\n## moectl\n")
    assert flags_in(server) == flags_in(help_of(PROGRAM))
    assert flags_in(client) - {"--listen"} == flags_in(help_of(moectl) + help_of(moectl, "bench"))


def test_links_lead_somewhere():
    for page, path in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text_of(page)):
            target = path.parent / file if file else path
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).lower() for each in headings]
                assert anchor in [each.replace(" ", "-") for each in anchors], (page, file, anchor)
