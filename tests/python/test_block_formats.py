"""MXFP8, MXFP4 and NVFP4 against torchao, bit for bit."""

import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from served import PROGRAM
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

import moed
from moed import Layout, Quantization, Router

pytest_plugins = ["client_fixtures"]

DTYPES = {
    "mxfp8": (torch.float8_e4m3fn, torch.float8_e8m0fnu),
    "mxfp4": (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu),
    "nvfp4": (torch.float4_e2m1fn_x2, torch.float8_e4m3fn),
}
each_format = pytest.mark.parametrize("name", DTYPES)


def preset(name, **options):
    return getattr(Quantization, name)(**options)


def by_torchao(name, x, scale=None, mode=ScaleCalculationMode.FLOOR):
    """Its scales and its values, as it computes them on the CPU."""
    if name == "nvfp4":
        return nvfp4_quantize(x.cpu(), 16, None if scale is None else scale.cpu())
    return to_mx(x.cpu(), DTYPES[name][0], 32, mode)


def assert_same_bytes(got, want):
    got, want = got.view(torch.uint8).cpu(), want.view(torch.uint8).cpu()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def assert_same_codes(got, want):
    """Beside a NaN scale, torchao's codes depend on the instructions that PyTorch multiplies by."""
    shape = (*got.scales.shape, -1)
    codes, want = got.y.view(torch.uint8).cpu().view(shape), want.view(torch.uint8).view(shape)
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        want = torch.where(got.scales.cpu().float().isnan()[..., None], codes, want)
    assert_same_bytes(codes, want)


def assert_as_torchao(device, name, x, scale=None):
    got = moed.quantize(
        x.to(device), preset(name), scales=None if scale is None else scale.to(device)
    )
    assert (got.y.dtype, got.scales.dtype) == DTYPES[name]
    scales, y = by_torchao(name, x, scale)
    assert_same_bytes(got.scales, scales)
    assert_same_codes(got, y)


def of_every_size(dtype):
    """Each row has another magnitude, from the denormals to the largest floats."""
    magnitudes = torch.arange(-150, 128, dtype=torch.float64).exp2()[:, None]
    x = torch.randn(len(magnitudes), 608, dtype=torch.float64) * magnitudes
    return x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def sprinkled(x, values):
    chosen = torch.tensor(values, dtype=x.dtype)[torch.randint(len(values), x.shape)]
    return torch.where(torch.rand(x.shape) < 0.02, chosen, x)


@each_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_equals_torchao(name, dtype, device):
    x = of_every_size(dtype)
    assert_as_torchao(device, name, x)
    assert_as_torchao(device, name, torch.zeros_like(x).copysign(x))
    assert_as_torchao(device, name, sprinkled(x, [0.0, -0.0, torch.inf, -torch.inf]))
    assert_as_torchao(device, name, sprinkled(x, [torch.inf, -torch.inf, torch.nan, -torch.nan]))


@each_format
def test_equals_torchao_on_every_bf16_value(name, device):
    x = torch.arange(65536).to(torch.int16).view(torch.bfloat16)
    assert_as_torchao(device, name, x.view(64, -1))
    assert_as_torchao(device, name, x.view(32, -1).T.contiguous())
    assert_as_torchao(device, name, x[torch.randperm(len(x))].view(64, -1))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_power_of_two_is_torchaos_rceil(name, device):
    x = sprinkled(of_every_size(torch.bfloat16), [0.0, torch.inf, torch.nan])
    got = moed.quantize(x.to(device), preset(name, power_of_two=True))
    scales, y = by_torchao(name, x, mode=ScaleCalculationMode.RCEIL)
    assert_same_bytes(got.scales, scales)
    assert_same_codes(got, y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nvfp4_under_a_tensors_scale(dtype, device):
    x = (torch.randn(500, 256) * torch.randn(500, 1).mul(3).exp()).to(dtype)
    assert_as_torchao(device, "nvfp4", x, per_tensor_amax_to_scale(x.abs().max()))
    x = sprinkled(of_every_size(dtype), [0.0, torch.inf, torch.nan])
    for scale in (1e-42, 1e-37, 3e-9, 0.7, 1e30, 3e38):
        assert_as_torchao(device, "nvfp4", x, torch.tensor([scale]))


@each_format
@pytest.mark.parametrize("shape", [(1, 32), (128, 128), (300, 352)])
def test_swizzles_as_torchao(name, shape, device):
    x = torch.randn(shape, device=device)
    got = moed.quantize(x, preset(name, scale_layout="swizzled"))
    assert_same_bytes(got.scales.flatten(), to_blocked(by_torchao(name, x)[0].view(torch.uint8)))


@each_format
@pytest.mark.parametrize("remote", [False, True])
def test_dispatch_gives_each_expert_its_own_tiles(name, remote, client, device):
    with device:
        x, logits = torch.randn(300, 96).bfloat16(), torch.randn(300, 4)
        outer = torch.rand(4) / 100 if name == "nvfp4" else None
    quantization = preset(name, scale_layout="swizzled")
    rows = (client if remote else moed).dispatch(
        x, logits, Router(2), Layout(align=128), quantization=quantization, scales=outer
    )
    assert (rows.y.dtype, rows.row_scales.dtype) == DTYPES[name]
    for expert, count in enumerate(rows.counts):
        first, end = rows.offsets[expert : expert + 2]
        tokens = x[rows.row_tokens[first : first + count]]
        scales, y = by_torchao(name, tokens, None if outer is None else outer[expert])
        assert_same_bytes(rows.y[first : first + count], y)
        tiles = to_blocked(scales.view(torch.uint8))
        assert_same_bytes(rows.row_scales[first:end].flatten(), tiles)


@pytest.mark.parametrize("remote", [False, True])
def test_numpy_gets_bytes_for_pairs(remote, client):
    x, y = torch.randn(5, 64), np.empty((5, 32), np.uint8)
    quantize = (client if remote else moed).quantize
    got = quantize(x.numpy(), Quantization.mxfp4())
    assert (got.y.dtype, got.scales.dtype) == (np.uint8, ml_dtypes.float8_e8m0fnu)
    quantize(x.numpy(), Quantization.mxfp4(), out={"y": y})
    scales, want = by_torchao("mxfp4", x)
    assert got.y.tolist() == y.tolist() == want.tolist()
    assert got.scales.astype(np.float32).tolist() == scales.float().tolist()


@each_format
def test_moectl_writes_what_safetensors_reads(name, server, tmp_path):
    x = torch.randn(5, 64).bfloat16()
    save_file({"x": x}, tmp_path / "in")
    options = f'--options={{"quantization": {{"format": "{name}"}}}}'
    files = [f"--in={tmp_path}/in", f"--out={tmp_path}/out"]
    moectl = Path(PROGRAM).with_name("moectl")
    subprocess.run([moectl, "quantize", f"--server={server.unix}", options, *files], check=True)
    got = load_file(tmp_path / "out")
    assert (got["y"].dtype, got["scales"].dtype) == DTYPES[name]
    scales, y = by_torchao(name, x)
    assert_same_bytes(got["y"], y)
    assert_same_bytes(got["scales"], scales)


@pytest.mark.parametrize("remote", [False, True])
def test_permute_moves_quantized_rows_from_a_view(remote, client, device):
    rows = moed.quantize(torch.randn(2, 64, device=device), Quantization.nvfp4())
    x, y = rows.y[:, :16], torch.empty(2, 16, dtype=rows.y.dtype, device=device)
    ids = torch.tensor([[1], [0]], device=device)
    moved = (client if remote else moed).permute(
        x, ids, Layout(2), x_scales=rows.scales[:, :2], out={"y": y}
    )
    assert_same_bytes(y, x.view(torch.uint8).flip(0))
    assert_same_bytes(moved.row_scales, rows.scales[:, :2].view(torch.uint8).flip(0))


def test_compiles(device):
    def rows(x):
        got = moed.quantize(x, Quantization.mxfp4(hadamard=64, scale_layout="swizzled"))
        return got.y, got.scales

    x = torch.randn(9, 128, device=device)
    compiled = torch.compile(rows, fullgraph=True, backend="aot_eager")
    for got, want in zip(compiled(x), rows(x), strict=True):
        assert_same_bytes(got, want)
