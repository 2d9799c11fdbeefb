"""The binding: every option, input and output reaches the kernels, in both frameworks."""

import dataclasses
import importlib.metadata
import inspect
import json
import multiprocessing
import pickle
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import plain_moe
import pytest
import torch
from torch.autograd import forward_ad

import moed
from moed import Layout, Quantization, Router
from moed._op_list import OPS

FAULT_CASES = json.loads((Path(__file__).parents[1] / "cases" / "faults.json").read_text())
DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
}


def case_tensor(fields, device):
    dtype = DTYPES[fields["dtype"]]
    values = [float(value) if dtype.is_floating_point else value for value in fields["values"]]
    return torch.tensor(values).to(dtype).view(fields["shape"]).to(device)


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape), name
        assert torch.equal(*(t[name].cpu().view(torch.uint8) for t in (got, want))), name


@pytest.mark.parametrize("case", FAULT_CASES, ids=lambda case: case["name"])
def test_gives_the_shared_cases_answers(case, device):
    groups = {"router": Router, "layout": Layout, "quantization": Quantization}
    arguments = {name: groups[name](**fields) for name, fields in case.get("options", {}).items()}
    arguments |= {name: case_tensor(fields, device) for name, fields in case["in"].items()}
    op = getattr(moed, case["op"].replace("-", "_"))
    if "error" in case:
        with pytest.raises(ValueError, match=case["error"]):
            op(**arguments)
            moed.check_faults()
        return
    result = op(**arguments, want=list(case["want"]))
    for name, fields in case["want"].items():
        want = case_tensor(fields, device)
        got = getattr(result, name)
        assert got.dtype == want.dtype
        # The cases hold the rows in use; the library's outputs go on to their bound.
        got = got[: len(want)] if name == "y" or name.startswith("row_") else got
        torch.testing.assert_close(got.float(), want.float(), rtol=1e-5, atol=0)


def test_dispatch_then_unpermute_is_a_moe_layer(device):
    x, logits = torch.randn(33, 24, device=device), torch.randn(33, 6, device=device)
    matrices = torch.randn(6, 24, 24, device=device) / 5
    rows = moed.dispatch(x, logits, Router(2, renormalize=True), Layout(align=8))
    top = logits.topk(2)
    assert torch.equal(rows.ids.long(), top.indices)
    y = torch.tanh(torch.bmm(rows.y[:, None], matrices[rows.row_experts])[:, 0])
    torch.testing.assert_close(
        moed.unpermute(y, rows.slot_rows, rows.weights).x,
        plain_moe.layer(x, top.indices, top.values.softmax(1), matrices),
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "int8"])
def test_numpy_gives_the_bits_of_torch(dtype, format, device):
    x, logits = torch.randn(9, 40).to(getattr(torch, dtype)), torch.randn(9, 8)
    options = {
        "router": Router(3),
        "layout": Layout(align=4, ranks=2),
        "quantization": Quantization(format, group_size=16),
        "want": [
            *("ids", "weights", "packed", "dense_weights", "mask", "expert_load"),
            *moed.PlanResult.__annotations__,
            *moed.PermuteResult.__annotations__,
        ],
    }
    numpy_x = x.float().numpy().astype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)
    arrays = moed.dispatch(numpy_x, logits.numpy(), **options).as_dict()
    tensors = moed.dispatch(x.to(device), logits.to(device), **options).as_dict()
    assert arrays.keys() == tensors.keys() == set(options["want"])
    for name, array in arrays.items():
        tensor = tensors[name].cpu()
        assert (f"torch.{array.dtype}", array.shape) == (str(tensor.dtype), tensor.shape)
        if "weights" in name:
            np.testing.assert_allclose(array, tensor.numpy(), rtol=1e-5)
        else:
            assert array.tobytes() == tensor.view(torch.uint8).numpy().tobytes(), name


@pytest.mark.parametrize("group", [Router, Layout, Quantization])
def test_every_option_is_read(group):
    x, logits = torch.randn(2, 32), torch.randn(2, 4)
    options = {"router": Router(1), "layout": Layout(), "quantization": Quantization()}
    name = group.__name__.lower()
    for field in (field for field in dataclasses.fields(group) if field.compare):
        bad = dataclasses.replace(options[name], **{field.name: [1]})
        with pytest.raises(TypeError, match=rf"^{name}\.{field.name}: is \[1\]; expected"):
            moed.dispatch(x, logits, **{**options, name: bad})


@pytest.mark.parametrize("op", sorted(OPS.keys() & set(moed.__all__)))
def test_a_signature_has_every_input_and_option_of_its_op(op):
    parameters = inspect.signature(getattr(moed, op)).parameters
    assert parameters.keys() == {*OPS[op].inputs, *OPS[op].options, "want", "out"}
    with pytest.raises(TypeError, match=rf"{op}\(\) got an unexpected keyword argument 'wnat'"):
        getattr(moed, op)(wnat=["x"])


def test_any_object_with_the_fields_gives_options():
    class Subclass(Router):
        pass

    logits, router = torch.randn(2, 4), Router(2, scale=3)
    want = moed.route(logits, router).weights
    for other in (Subclass(2, scale=3), types.SimpleNamespace(**dataclasses.asdict(router))):
        assert torch.equal(moed.route(logits, other).weights, want)


def test_named_options_mean_what_they_say():
    logits = torch.randn(4, 8)
    scores = {
        "softmax": logits.softmax(1),
        "sigmoid": logits.sigmoid(),
        "sqrt_softplus": torch.nn.functional.softplus(logits).sqrt(),
    }
    for name, score in scores.items():
        torch.testing.assert_close(
            moed.route(logits, Router(2, score=name)).weights, score.topk(2).values
        )
    ids, weights = torch.zeros(2, 1, dtype=torch.int32), torch.tensor([[1.0], [2.0]])
    for drop, kept in [("last", [[0], [-1]]), ("lightest", [[-1], [0]])]:
        layout = Layout(1, expert_capacity=1, drop=drop)
        assert moed.plan(ids, layout, weights=weights).slot_rows.tolist() == kept
    x = torch.randn(5, 512)
    for quantization, shapes in [
        (Quantization(scaling="per_row"), [(5, 512), (5, 1)]),
        (Quantization(activation="silu_mul"), [(5, 256), (5, 2)]),
        (Quantization(scale_layout="transposed"), [(5, 512), (4, 8)]),
        (Quantization(scale_layout="transposed_ue8m0", power_of_two=True), [(5, 512), (1, 8)]),
    ]:
        assert [t.shape for t in moed.quantize(x, quantization).as_dict().values()] == shapes


@pytest.mark.parametrize(
    "dtype", ["int64", "i64", torch.int64, np.int64, np.dtype("int64")], ids=repr
)
def test_takes_a_dtype_by_any_name(dtype):
    assert moed.route(torch.randn(1, 4), Router(1), ids_dtype=dtype).ids.dtype == torch.int64


def test_takes_empty_batches(device):
    x = torch.empty(0, 16, device=device)
    rows = moed.dispatch(x, torch.empty(0, 4, device=device), Router(2))
    assert rows.offsets.tolist() == [0] * 5
    assert moed.unpermute(rows.y, rows.slot_rows, rows.weights).x.shape == (0, 16)
    assert moed.plan(np.empty((0, 2), np.int32), Layout(4), want="slot_rows").slot_rows.size == 0


def test_takes_strided_and_offset_inputs(device):
    x = torch.randn(7, 47, device=device)
    ids = plain_moe.random_ids(6, 4, 2, device)
    for view in (x[1:], x[1:, ::2], x[:6, :6].T, x[:1].expand(6, -1)):
        want = view[plain_moe.row_slots(ids) // 2]
        assert torch.equal(moed.permute(view, ids, Layout(4)).y, want)


def test_takes_any_numpy_array_of_a_known_dtype():
    logits = np.random.default_rng(0).random((5, 8), np.float32)
    want = moed.route(logits, Router(2)).ids
    records = np.zeros((5, 8), [("tag", "u1"), ("logit", "f4")])
    records["logit"] = logits
    frozen = np.frombuffer(logits.tobytes(), np.float32).reshape(5, 8)
    for array in (frozen, np.asfortranarray(logits), logits[::-1].copy()[::-1], records["logit"]):
        np.testing.assert_array_equal(moed.route(array, Router(2)).ids, want)
    with pytest.raises(ValueError, match="logits: has dtype >f4"):
        moed.route(logits.astype(">f4"), Router(2))


def test_writes_into_out_and_adds_to_the_load(device):
    logits = torch.randn(50, 8, device=device)
    fresh = moed.route(logits, Router(2), want=["ids", "expert_load"])
    assert torch.equal(fresh.expert_load, fresh.ids.flatten().bincount(minlength=8))
    out = {"ids": torch.empty_like(fresh.ids), "expert_load": fresh.expert_load.clone()}
    result = moed.route(logits, Router(2), out=out)
    assert result.ids is out["ids"]
    assert result.as_dict().keys() == {"ids", "weights", "expert_load"}
    assert torch.equal(out["ids"], fresh.ids)
    assert torch.equal(out["expert_load"], 2 * fresh.expert_load)


def test_autograd_sees_a_write_into_out(device):
    y, weight = torch.zeros(2, 4, device=device), torch.ones(4, device=device, requires_grad=True)
    loss = (y * weight).sum()
    ids = torch.tensor([[1], [0]], device=device)
    moed.permute(torch.ones_like(y), ids, Layout(2), out={"y": y})
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_takes_arrays_and_inference_tensors():
    with torch.inference_mode():
        out = {"ids": np.empty((2, 1), np.int32), "weights": torch.zeros(2, 1)}
        counts = moed.route(torch.eye(2), Router(1, renormalize=True), Layout(), out=out).counts
    assert (out["ids"].tolist(), out["weights"].tolist()) == ([[0], [1]], [[1], [1]])
    assert counts.tolist() == [1, 1]


def test_autograd_tells_a_plans_tables_apart(device):
    plan = moed.plan(torch.tensor([[1], [0]], device=device), Layout(2))
    y = torch.ones(2, 4, device=device, requires_grad=True)
    loss = moed.unpermute(y, plan.slot_rows).x.sum()
    plan.counts.add_(1)
    loss.backward(retain_graph=True)
    assert torch.equal(y.grad, torch.ones_like(y))
    plan.slot_rows.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_refuses_a_forward_mode_tangent():
    logits = torch.eye(2)
    with forward_ad.dual_level():
        assert moed.route(logits, Router(1)).ids.tolist() == [[0], [1]]
        with pytest.raises(NotImplementedError, match="logits: has a tangent"):
            moed.route(forward_ad.make_dual(logits, torch.ones(2, 2)), Router(1))


def test_dispatch_gives_outputs_of_the_logits_kind():
    x, logits = torch.ones(2, 4), torch.eye(2)
    assert isinstance(moed.dispatch(x, logits.numpy(), Router(1)).y, np.ndarray)
    assert isinstance(moed.dispatch(x.numpy(), logits, Router(1)).y, torch.Tensor)


def test_refuses_a_format_in_place_of_a_quantization():
    with pytest.raises(TypeError, match=r"quantization: is 'int8'; expected a moed\.Quantization"):
        moed.quantize(torch.ones(1, 128), "int8")


def test_lists_the_clients_among_its_names():
    assert {"Client", "AsyncClient"} <= {*moed.__all__} <= {*dir(moed)}


def test_a_result_has_only_what_was_made():
    result = moed.plan(torch.tensor([[1], [0]]), Layout(2), want=["slot_rows", "ends"])
    assert result.slot_rows is result.slot_rows
    assert "ends=tensor([1, 2]" in repr(result)
    assert pickle.loads(pickle.dumps(result)).slot_rows.tolist() == [[1], [0]]
    with pytest.raises(AttributeError, match="counts is not among this call's outputs"):
        _ = result.counts


LOGITS = torch.zeros(3, 4)
MISALIGNED = np.frombuffer(bytearray(49), np.float32, offset=1).reshape(3, 4)
READ_ONLY = np.frombuffer(bytes(12), np.int32).reshape(3, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"logits": [[0.0]]}, TypeError, "logits: is a list; expected a NumPy array"),
        ({"logits": None}, ValueError, "logits: is missing"),
        ({"logits": LOGITS.double()}, ValueError, "logits: .*F64"),
        ({"logits": LOGITS.cfloat()}, ValueError, "logits: has dtype torch.complex64"),
        ({"logits": LOGITS.to_sparse()}, ValueError, "logits: "),
        ({"logits": LOGITS.view(1, 1, 1, 3, 4)}, ValueError, "logits: "),
        ({"logits": MISALIGNED}, ValueError, "logits: is not aligned"),
        ({"out": {"dense_weights": MISALIGNED}}, ValueError, "dense_weights: is not aligned"),
        ({"bias": torch.zeros(5)}, ValueError, "bias: has 5 .*logits has 4 experts"),
        ({"bias": torch.zeros(4, device="meta")}, ValueError, "bias: "),
        ({"router": {"top_k": 1}}, TypeError, "router: .*expected a moed.Router"),
        ({"router": Router(1.0)}, TypeError, "router.top_k: is 1.0; expected an integer"),
        ({"router": Router(2**32 + 1)}, ValueError, "router.top_k: is 4294967297"),
        ({"router": Router(1, score="relu")}, ValueError, "router.score: is 'relu'; expected one"),
        ({"router": Router(1, renormalize="no")}, TypeError, "renormalize: is 'no'"),
        ({"ids_dtype": "long"}, ValueError, "ids_dtype: is 'long'"),
        ({"want": ["counts"]}, ValueError, "want: 'counts' is not an output .* has ids, weights"),
        ({"want": [1]}, TypeError, "want: holds a int"),
        ({"out": LOGITS}, TypeError, "out: is a Tensor"),
        ({"out": {"y": LOGITS}}, ValueError, "out: 'y' is not an output"),
        ({"out": {"weights": torch.zeros(2, 1)}}, ValueError, r"weights: is F32 \[2, 1\]; exp"),
        ({"out": {"weights": torch.zeros(3, 2)[:, :1]}}, ValueError, "is not contiguous"),
        ({"out": {"ids": READ_ONLY}}, ValueError, "is read-only"),
        ({"out": {"dense_weights": LOGITS}}, ValueError, "overlaps the input logits"),
        ({"out": {"weights": torch.zeros(3, 1).requires_grad_()}}, ValueError, "a gradient"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_the_cause_of_a_bad_call(arguments, error, message):
    with pytest.raises(error, match=message):
        moed.route(**{"logits": LOGITS, "router": Router(1), **arguments})


@pytest.mark.parametrize("bias", [[0.0] * 4, 3, np.zeros(4, "f")], ids=["list", "int", "array"])
def test_names_an_input_that_is_no_tensor_beside_a_gradient(bias):
    with pytest.raises(TypeError, match=f"bias: is a {type(bias).__name__}; expected a PyTorch"):
        moed.route(torch.randn(2, 4, requires_grad=True), Router(1), bias=bias)


def test_a_fault_on_the_cpu_raises_at_once():
    with pytest.raises(ValueError, match="slot_rows: the value at flat index 1"):
        moed.unpermute(torch.zeros(2, 4), torch.tensor([[0], [2]]))
    moed.check_faults()


def big_permute(_=None):
    x = np.arange(2048 * 512, dtype=np.float32).reshape(2048, 512)
    ids = np.arange(2048, dtype=np.int32)[::-1].reshape(-1, 1).copy()
    return np.array_equal(moed.permute(x, ids, Layout(2048)).y, x[::-1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_threads_and_forked_children_share_nothing_harmful():
    moed.set_num_threads(3)
    try:
        assert moed.get_num_threads() == 3
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(big_permute, range(8)))
        with multiprocessing.get_context("fork").Pool(1) as children:
            assert children.apply_async(big_permute).get(timeout=60)
    finally:
        moed.set_num_threads(0)
    with pytest.raises(ValueError, match="threads: is -1"):
        moed.set_num_threads(-1)


def test_a_subclass_gives_the_same_bits(device):
    class Subclass(torch.Tensor):
        pass

    x, logits = torch.randn(6, 32, device=device).bfloat16(), torch.randn(6, 4, device=device)
    options = {"router": Router(2), "quantization": Quantization()}
    assert_same_bits(
        moed.dispatch(x.as_subclass(Subclass), logits.as_subclass(Subclass), **options).as_dict(),
        moed.dispatch(x, logits, **options).as_dict(),
    )


def test_the_package_stands_alone():
    script = """
import sys, moed, numpy
assert moed.route(numpy.eye(3, dtype="f"), moed.Router(1)).ids.tolist() == [[0], [1], [2]]
assert not {"torch", "grpc"} & sys.modules.keys()
for line in open("/proc/self/maps"):
    if any(name in line for name in ("libabsl", "libhwy", "libtorch", "libgrpc", "libcudart")):
        assert "/moed.libs/" in line, line
import torch
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_wheel_carries_the_licences_of_what_it_holds():
    files = importlib.metadata.files("moed")
    texts = {file.stem: file.read_text() for file in files if "licenses" in file.parts}
    holders = {"libabsl": "Google", "libhwy": "Google", "nlohmann-json3": "Niels Lohmann"}
    holders |= {"nanobind": "Wenzel Jakob", "robin-map": "Thibaut", "Apache-2.0": "APPENDIX"}
    for name, words in (holders | ({"cuda": "NVIDIA"} if moed.built_with_cuda() else {})).items():
        assert words in texts[name], name


@pytest.mark.parametrize("layout", [Layout.deepgemm(4), Layout.deepgemm_masked(4, capacity=8)])
def test_deepgemm_presets_write_the_rows_and_leave_the_padding(layout, device):
    x = torch.randn(5, 16, device=device)
    ids = torch.tensor([[0], [3], [3], [1], [0]], device=device)
    cleared = moed.permute(x, ids, dataclasses.replace(layout, skip_padding=False))
    y = torch.full_like(cleared.y, 7)
    moed.permute(x, ids, layout, out={"y": y})
    assert torch.equal(y, torch.where(cleared.row_tokens[:, None] >= 0, cleared.y, 7))
