import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
import report

PLAN = "plan/deepseek-v3/even/T:16"
DISPATCH = "dispatch/deepseek-v3/even/T:1"


def read(folder: Path, *peers: object) -> dict[str, report.Work]:
    times = {PLAN: 4.0, DISPATCH: 5.0, "plan/deepseek-v3/skewed/T:16": 9.0}
    ours = [
        {"name": f"{name}/iterations:1/manual_time", "real_time": us, "floor_us": 1}
        for name, us in times.items()
    ]
    paths = []
    for index, document in enumerate([{"benchmarks": ours}, *peers]):
        paths.append(folder / f"{index}.json")
        paths[-1].write_text(json.dumps(document, indent=1), "utf-8-sig", newline="\r\n")
    return report.read(paths[0], paths[1:])


def rows(name: str, **times: float) -> list[dict[str, object]]:
    return [{"name": name, "who": who, "us": us} for who, us in times.items()]


def test_a_layers_model_includes_its_format() -> None:
    name = "forward/qwen3-moe/bf16/skewed/T:16/iterations:1/manual_time"
    assert report.parse_name(name) == ("forward, qwen3-moe/bf16, skewed", 16)


def test_every_loss_is_listed_at_the_peers_best_time(tmp_path: Path) -> None:
    works = read(tmp_path, rows(PLAN, a=2, b=3.2, c=4), rows(PLAN, a=8))
    assert report.losses(works) == [
        "- plan, deepseek-v3, T 16: 4.00 µs against 2.00 for a (100.0% slower)",
        "- plan, deepseek-v3, T 16: 4.00 µs against 3.20 for b (25.0% slower)",
    ]


def test_table_chain_and_plot_show_the_shared_works(tmp_path: Path) -> None:
    works = read(tmp_path, rows(DISPATCH, slow=120, fast=12.5))
    assert report.table(works)[2:] == [
        "| dispatch, deepseek-v3 | **moed** | 5.00 |",
        "|  | floor | 1.00 |",
        "|  | fast | 12.5 |",
        "|  | slow | 120 |",
    ]
    assert report.fastest_chains(works)[2:] == [
        "| dispatch, deepseek-v3 | 1 | fast | 12.5 | 5.00 | 2.50 |"
    ]
    report.plot(works, tmp_path / "plot.svg")
    assert "2.50" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("peers", "message"),
    [
        (rows(PLAN, a=0), "1.json: .* expected a positive time"),
        (rows("plan", a=1), "1.json: 'plan' is not named like"),
        ({"benchmarks": []}, "1.json: expected a list"),
        (rows("route/kimi-k2/even/T:1", a=1), "no case in common"),
    ],
)
def test_bad_files_are_named(tmp_path: Path, peers: object, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        read(tmp_path, peers)
