import dataclasses
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moed

CASES = sorted((Path(__file__).parents[1] / "cases" / "routers").iterdir())


def test_every_model_routes_as_in_transformers(device):
    assert len(CASES) > 60
    for case in CASES:
        inputs = load_file(case / "in.safetensors", device=device.type)
        want = load_file(case / "want.safetensors", device=device.type)
        got = moed.route(router=moed.load_model_config(case).router, **inputs)
        ids, order = got.ids.sort()
        assert torch.equal(ids, want["ids"].int()), case.name
        weights = got.weights.gather(1, order)
        torch.testing.assert_close(weights, want["weights"], rtol=1e-5, atol=1e-30, msg=case.name)


def test_reads_a_config_in_any_form(repository, tmp_path):
    folder = repository / "tests" / "cases" / "routers" / "deepseek-v3"
    text = (folder / "config.json").read_text()
    saved_on_windows = tmp_path / "modèle.json"
    saved_on_windows.write_text(text, encoding="utf-8-sig", newline="\r\n")
    want = moed.ModelOptions(
        model_type="deepseek_v3",
        router=moed.Router(8, score="sigmoid", groups=8, top_groups=4, renormalize=True, scale=2.5),
        layout=moed.Layout(256),
        weigh_input=False,
        inputs=("bias",),
    )
    for config in (folder, str(folder / "config.json"), saved_on_windows, json.loads(text)):
        assert moed.load_model_config(config) == want
    assert moed.load_model_config(folder.with_name("llama4")).weigh_input
    assert "deepseek_v3" in moed.known_model_types()


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"model_type": "deepseek_v3"}, "bias"),
        ({"model_type": "deepseek_v4"}, "forced_ids"),
        ({"model_type": "diffusion_gemma", "num_experts": 256, "moe_k": 2}, "expert_scales"),
    ],
)
def test_a_models_router_is_not_run_without_its_inputs(config, name):
    router, logits = moed.load_model_config(config, layer=0).router, torch.zeros(1, 256)
    with pytest.raises(ValueError, match=f"^{name}: is missing"):
        moed.route(logits, router)
    with pytest.raises(ValueError, match=f"^{name}: is missing"):
        moed.dispatch(logits, logits, dataclasses.replace(router, top_k=1))


@pytest.mark.parametrize("trains", [False, True])
def test_llama4s_weights_are_applied_once(trains, device):
    model = moed.load_model_config({"model_type": "llama4"})
    x = torch.ones(3, 4, device=device, requires_grad=trains)
    logits = torch.zeros(3, 16, device=device)
    rows = moed.dispatch(x, logits, model.router, model.layout, weigh_input=model.weigh_input)
    torch.testing.assert_close(moed.unpermute(rows.y, rows.slot_rows, rows.weights).x, x / 2)
    assert rows.as_dict().keys().isdisjoint(["weights", "row_weights"])


def test_takes_a_layer_where_layers_differ():
    config = {"model_type": "hunyuan_v1_moe", "num_experts": 8, "moe_topk": [1, 2]}
    assert moed.load_model_config(config, layer=1).router.top_k == 2
    with pytest.raises(ValueError, match="layer"):
        moed.load_model_config(config)


def test_names_the_cause_of_a_bad_config(tmp_path):
    with pytest.raises(ValueError, match='"llama" is not a MoE model'):
        moed.load_model_config({"model_type": "llama"})
    with pytest.raises(FileNotFoundError, match=r"config\.json"):
        moed.load_model_config(tmp_path)
    with pytest.raises(TypeError, match="config: is a int"):
        moed.load_model_config(3)
