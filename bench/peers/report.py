#!/usr/bin/env python3
"""Sets moebench's times beside its peers': a Markdown table, moed's losses, and a plot."""

import argparse
import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

# A layer's model includes its format, and Google Benchmark adds a suffix.
CASE_NAME = re.compile(r"(\w+)/([^/]+(?:/\w+)?)/(\w+)/T:(\d+)(?:/.*)?")

Times = dict[int, float]  # microseconds, by T


@dataclass
class Work:
    moed: Times = field(default_factory=dict)
    floor: Times = field(default_factory=dict)
    peers: dict[str, Times] = field(default_factory=lambda: defaultdict(dict))

    def ranking(self, tokens: int) -> list[tuple[float, str]]:
        return sorted((times[tokens], who) for who, times in self.peers.items() if tokens in times)

    def speedups(self) -> Times:
        return {t: self.ranking(t)[0][0] / us for t, us in self.moed.items() if self.ranking(t)}


def parse_name(name: str) -> tuple[str, int]:
    """Returns the work's title and T."""
    if not (match := CASE_NAME.fullmatch(name)):
        raise ValueError(f"{name!r} is not named like route/kimi-k2/even/T:16")
    work, model, routing, tokens = match.groups()
    return f"{work}, {model}" + ("" if routing == "even" else f", {routing}"), int(tokens)


def checked_time(row: dict[str, Any], key: str) -> float:
    if not 0 < row[key] < math.inf:
        raise ValueError(f"{row['name']} has {key} {row[key]}; expected a positive time")
    return float(row[key])


def add_moebench(works: dict[str, Work], document: dict[str, Any]) -> None:
    repetitions = defaultdict(list)
    for row in document["benchmarks"]:
        if row.get("run_type") != "aggregate":
            repetitions[parse_name(row["name"])].append(row)
    for (title, tokens), rows in sorted(repetitions.items(), key=lambda item: item[0][1]):
        for times, key in ((works[title].moed, "real_time"), (works[title].floor, "floor_us")):
            times[tokens] = statistics.median(checked_time(row, key) for row in rows)


def add_peers(works: dict[str, Work], rows: list[dict[str, Any]]) -> None:
    """A peer with several times for a case is given its best."""
    for row in rows:
        title, tokens = parse_name(row["name"])
        times = works[title].peers[row["who"]]
        times[tokens] = min(checked_time(row, "us"), times.get(tokens, math.inf))


def read(moebench: Path, peers: list[Path]) -> dict[str, Work]:
    works: dict[str, Work] = defaultdict(Work)
    for index, path in enumerate((moebench, *peers)):
        try:
            (add_peers if index else add_moebench)(works, json.loads(path.read_bytes()))
        except (AttributeError, KeyError, TypeError) as error:
            expected = "a list of {name, who, us}" if index else "moebench's --benchmark_out"
            raise ValueError(f"{path}: expected {expected} ({error!r})") from error
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
    shared = {title: work for title, work in works.items() if work.speedups()}
    if not shared:
        raise ValueError(f"{moebench} has no case in common with the peers")
    return shared


def figure(us: float | None) -> str:
    return "" if us is None else f"{us:.{2 if us < 10 else 1 if us < 100 else 0}f}"


def line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def table(works: dict[str, Work]) -> list[str]:
    counts = sorted({tokens for work in works.values() for tokens in work.moed})
    lines = [line(["work", "who", f"T {counts[0]}", *counts[1:]])]
    lines.append("|---|---|" + "--:|" * len(counts))
    for title, work in works.items():
        lines.append(line([title, "**moed**", *(figure(work.moed.get(t)) for t in counts)]))
        peers = sorted(work.peers.items(), key=lambda it: statistics.geometric_mean(it[1].values()))
        for who, times in [("floor", work.floor), *peers]:
            lines.append(line(["", who, *(figure(times.get(t)) for t in counts)]))
    return lines


def losses(works: dict[str, Work]) -> list[str]:
    return [
        f"- {title}, T {tokens}: {figure(ours)} µs against {figure(theirs)} for {who}"
        f" ({ours / theirs - 1:.1%} slower)"
        for title, work in works.items()
        for tokens, ours in work.moed.items()
        for theirs, who in work.ranking(tokens)
        if theirs < ours
    ] or ["None."]


def fastest_chains(works: dict[str, Work]) -> list[str]:
    lines = []
    for title, work in works.items():
        if title.startswith("dispatch,"):
            for tokens, speedup in work.speedups().items():
                theirs, who = work.ranking(tokens)[0]
                ours = figure(work.moed[tokens])
                lines.append(line([title, tokens, who, figure(theirs), ours, f"{speedup:.2f}"]))
    header = line(["work", "T", "fastest chain", "its µs", "moed's µs", "speed-up"])
    return [header, "|---|--:|---|--:|--:|--:|", *lines] if lines else []


def markdown(works: dict[str, Work]) -> str:
    sections = {
        "µs per call": table(works),
        "Where moed is slower": losses(works),
        "Dispatch against the fastest chain of peers' kernels": fastest_chains(works),
    }
    return "\n\n".join(f"## {name}\n" + "\n".join(body) for name, body in sections.items() if body)


def plot(works: dict[str, Work], path: Path) -> None:
    """A grid of works by T, for a dozen curves near 1 would hide one another."""
    speedups = [work.speedups() for work in works.values()]
    counts = sorted({tokens for row in speedups for tokens in row})
    picture = Figure(figsize=(7.5, 1.1 + 0.32 * len(works)), layout="constrained")
    axes = picture.subplots()
    shades = [[math.log2(row.get(tokens, 1)) for tokens in counts] for row in speedups]
    axes.pcolormesh(shades, cmap="RdBu", vmin=-3, vmax=3, edgecolors="white")
    for y, row in enumerate(speedups):
        for tokens, speedup in row.items():
            color = "white" if not 0.25 < speedup < 4 else "black" if speedup >= 1 else "darkred"
            x = counts.index(tokens)
            axes.text(x + 0.5, y + 0.5, f"{speedup:.2f}", ha="center", va="center", color=color)
    axes.set_xticks([x + 0.5 for x in range(len(counts))], map(str, counts))
    axes.set_yticks([y + 0.5 for y in range(len(works))], works)
    axes.set(xlabel="tokens", title="moed's speed-up over the best peer", frame_on=False)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    # Text as text keeps the file small; without a date or random ids, equal times give equal files.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "moed"}):
        picture.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("moebench", type=Path, help="from moebench --benchmark_out=FILE")
    parser.add_argument("peers", type=Path, nargs="+", help="as pytorch.py writes, on that device")
    parser.add_argument("--plot", type=Path, help="the SVG file to write")
    flags = parser.parse_args()
    try:
        works = read(flags.moebench, flags.peers)
        if flags.plot:
            plot(works, flags.plot)
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(markdown(works))


if __name__ == "__main__":
    main()
