"""Runs the benchmarks of collectives and training, and holds each result against its target.

It prints a Markdown table, and leaves the raw rows and a plot in target/bench. Use an idle machine.
"""

import argparse
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
OUT = ROOT / "target" / "bench"
KIB, MIB = 1 << 10, 1 << 20
BOTH = ["--dtypes", "float32", "bfloat16"]
MANY_HOSTS_OPS = ["all_reduce", "all_gather", "reduce_scatter"]
MANY_HOSTS_SIZES = ["64", "4K", "64K", "256K", "1M", "4M", "32M"]
MANY_HOSTS = [
    ["--tcp", "--ranks", ranks, "--ops", *MANY_HOSTS_OPS, "--sizes", ",".join(MANY_HOSTS_SIZES), *BOTH]
    for ranks in ("8", "16")
]
RUNS = [
    ["--peers", "gloo", "mpich", "--sizes", "8,4K,256K,4M,64M,256M", *BOTH],
    ["--ranks", "4", "--ops", "all_reduce", "--sizes", "8,4K,64M", *BOTH],
    ["--ranks", "8", "--ops", "all_reduce", "--sizes", "8,4K,64M", *BOTH],
    ["--tcp", *BOTH],
    ["--device", "tpu", *BOTH],
    ["--device", "tpu", "--ops", "all_reduce_x32", "--sizes", "4K", *BOTH],
]
Row = dict[str, Any]


def measure_collectives(name: str, runs: list[list[str]], seconds: str) -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    rows = OUT / f"{name}.jsonl"
    rows.write_text("")
    for run in runs:
        subprocess.run([BIN / "tpu-dist", "bench", *run, "--seconds", seconds, "--json", rows], check=True)


def measure(seconds: str) -> None:
    measure_collectives("collectives", RUNS, seconds)
    (OUT / "steps.jsonl").write_text("")
    for flags, part in (
        (["--nproc-per-node", "2"], "cpu"),
        (["--virtual", "v5p:1x2x1"], "tpu"),
        (["--virtual", "v5e:2x2"], "mesh"),
    ):
        command: list[str | Path] = [
            BIN / "tpurun",
            *flags,
            ROOT / "benches" / "steps.py",
            part,
            OUT / "steps.jsonl",
        ]
        autoload = str(int(part != "cpu"))
        env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
        subprocess.run(command, check=True, env=env, timeout=900)
    checks = subprocess.check_output(
        ["cargo", "bench", "--quiet", "--package=tpu-dist-process-group", "--bench=checks"], cwd=ROOT
    )
    with (OUT / "steps.jsonl").open("a") as file:
        print(json.dumps({"name": "checks", "figures": {"seconds": float(checks)}}), file=file)


def load(name: str) -> list[Row]:
    return [json.loads(line) for line in (OUT / f"{name}.jsonl").read_text().splitlines()]


def ratio(seconds: dict[str, float], peer: str) -> float:
    return seconds[peer] / seconds["tpu_dist"]


def collective_targets(rows: list[Row]) -> Iterator[str]:
    def target(
        text: str,
        peer: str,
        goal: float,
        ranks: tuple[int, ...],
        chosen: Callable[[Row], bool],
        tcp: bool = False,
    ) -> str:
        found = [
            row
            for row in rows
            if peer in row["seconds"] and row["ranks"] in ranks and row["tcp"] == tcp and chosen(row)
        ]
        found.sort(key=lambda row: ratio(row["seconds"], peer))
        low, high = (ratio(row["seconds"], peer) for row in (found[0], found[-1]))
        missed = [row for row in found if ratio(row["seconds"], peer) < goal]
        lost = "; ".join(
            f"{row['op']} {row['dtype']} {row['bytes']:,} B: {ratio(row['seconds'], peer):.2f}"
            for row in missed
        )
        lost = lost if len(missed) <= 6 else f"{len(missed)} of {len(found)}"
        return f"| {text} | {peer} | {goal:g}x | {low:.2f} to {high:.2f}x | {lost or 'none'} |"

    def among(ops: str, low: int, high: int) -> Callable[[Row], bool]:
        names = ops.split() or ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
        return lambda row: row["op"] in names and low <= row["bytes"] <= high

    top, moves = 256 * MIB, "all_gather all_to_all broadcast"
    yield target("CPU, 2 ranks, all_reduce of 8 B", "gloo", 40, (2,), among("all_reduce", 0, 8))
    yield target("CPU, 2 ranks, all_reduce up to 4 KiB", "gloo", 20, (2,), among("all_reduce", 0, 4 * KIB))
    yield target("CPU, 2 ranks, every operation up to 4 KiB", "gloo", 10, (2,), among("", 0, 4 * KIB))
    yield target(
        "CPU, 2 ranks, all_reduce at 4 and 64 MiB", "gloo", 3, (2,), among("all_reduce", 4 * MIB, 64 * MIB)
    )
    yield target(
        "CPU, 2 ranks, reductions from 256 KiB",
        "mpich",
        1,
        (2,),
        among("all_reduce reduce_scatter", 256 * KIB, top),
    )
    yield target("CPU, 2 ranks, the others from 4 MiB", "mpich", 0.9, (2,), among(moves, 4 * MIB, top))
    yield target("CPU, 4 and 8 ranks, all_reduce up to 4 KiB", "gloo", 10, (4, 8), among("", 0, 4 * KIB))
    yield target("CPU, 4 and 8 ranks, all_reduce at 64 MiB", "gloo", 2, (4, 8), among("", 64 * MIB, top))
    yield target("Two hosts over TCP, every size", "gloo", 1, (2,), among("", 0, top), tcp=True)
    fixed = "all_reduce all_gather reduce_scatter broadcast"
    yield target("`tpu`, up to 4 KiB, but for all_to_all", "torch-tpu", 1.2, (2,), among(fixed, 0, 4 * KIB))
    yield target("`tpu`, all_to_all up to 4 KiB", "torch-tpu", 0.7, (2,), among("all_to_all", 0, 4 * KIB))
    yield target("`tpu`, from 256 KiB", "torch-tpu", 1, (2,), among("", 256 * KIB, top))
    yield target("`tpu`, 32 coalesced tensors", "torch-tpu", 2, (2,), among("all_reduce_x32", 0, top))


def many_hosts_table(rows: list[Row]) -> Iterator[str]:
    """The ratio to gloo at each size. Those below the target of 1 are in bold."""
    lines: dict[str, list[str]] = {}
    for row in rows:
        found = ratio(row["seconds"], "gloo")
        cells = lines.setdefault(f"{row['ranks']} | {row['op']} | {row['dtype']}", [])
        cells.append(f"{found:.2f}" if found >= 1 else f"**{found:.2f}**")
    yield f"| Hosts | Operation | Type | {' | '.join(MANY_HOSTS_SIZES)} |"
    yield "|---:|---|---|" + "---:|" * len(MANY_HOSTS_SIZES)
    yield from (f"| {name} | {' | '.join(cells)} |" for name, cells in lines.items())


def step_targets(steps: dict[str, dict[str, float]]) -> Iterator[str]:
    goals = {"fused": 1.3, "handshake": 2, "KiB, no promise": 0.6, "KiB, lockstep": 1.2, "send": 0.9}
    for name, seconds in steps.items():
        if "tpu_dist" in seconds:
            peer, goal = (
                next(key for key in seconds if key != "tpu_dist"),
                next((goal for words, goal in goals.items() if words in name), 1),
            )
            result = f"{ratio(seconds, peer):.2f}x ({seconds['tpu_dist'] * 1e3:.3g} ms)"
            lost = "none" if ratio(seconds, peer) >= goal else "missed"
            yield f"| {name} | {peer} | {goal:g}x | {result} | {lost} |"


def plot(rows: list[Row]) -> str:
    """The time of a float32 all_reduce on two ranks, by size, on logarithmic axes."""
    lines = {"gloo": "#b3541e", "mpich": "#6b5ca5", "tpu_dist": "#0b6e4f", "copy": "#888888"}

    def point(size: float, seconds: float) -> tuple[float, float]:
        return 80 + (math.log2(size) - 3) * 20, 350 - (math.log10(seconds) + 7) * 44

    def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [
        '<rect width="700" height="390" fill="white"/>',
        text(350, 22, "all_reduce, float32, two ranks on one host: time per call"),
    ]
    for exponent, label in zip(
        range(-6, 1), ["1 µs", "10 µs", "100 µs", "1 ms", "10 ms", "100 ms", "1 s"], strict=True
    ):
        y = point(8, 10.0**exponent)[1]
        parts += [f'<path d="M80 {y:.0f}H580" stroke="#ddd"/>', text(70, y + 4, label, "end")]
    sizes = {8: "8 B", 4 * KIB: "4 KiB", 256 * KIB: "256 KiB", 4 * MIB: "4 MiB", 256 * MIB: "256 MiB"}
    parts += [text(point(size, 1)[0], 372, label) for size, label in sizes.items()]
    for index, (name, colour) in enumerate(lines.items()):
        points = " ".join("{:.0f},{:.0f}".format(*point(row["bytes"], row["seconds"][name])) for row in rows)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
        parts.append(text(595, 70 + 20 * index, "one copy" if name == "copy" else name, "start", colour))
    font = 'font-family="sans-serif" font-size="14"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 700 390" {font}>'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", default="0.3", help="to spend on each figure")
    parser.add_argument("--reuse", action="store_true", help="only summarise the last run")
    parser.add_argument("--many-hosts", action="store_true", help="only compare with gloo on 8 and 16 hosts")
    args = parser.parse_args()
    if not args.reuse:
        measure_collectives("many-hosts", MANY_HOSTS, args.seconds)
    print("", *many_hosts_table(load("many-hosts")), sep="\n")
    if args.many_hosts:
        return
    if not args.reuse:
        measure(args.seconds)
    rows, steps = load("collectives"), {row["name"]: row["figures"] for row in load("steps")}
    print("\n| Work | Peer | Target | Measured | Below the target |\n|---|---|---|---|---|")
    print("\n".join([*collective_targets(rows), *step_targets(steps)]))
    sums = [row for row in rows if row["op"] == "all_reduce" and "mpich" in row["seconds"]]
    checks, call = (
        steps["checks"]["seconds"] + steps["source line"]["seconds"],
        sums[0]["seconds"]["tpu_dist"],
    )
    print(f"\nChecks at 8 B: {checks * 1e6:.2f} us of {call * 1e6:.1f} us, or {checks / call:.1%}")
    print(
        "Extra memory per rank:",
        ", ".join(f"{extra / KIB:.0f} KiB at {size}" for size, extra in steps["memory"].items()),
    )
    print(
        "A ring's buffers:",
        ", ".join(f"{times:.2f}x for {name}" for name, times in steps["ring memory"].items()),
    )
    print(f"A waiting rank uses {steps['waiting']['share']:.2%} of a core")
    (OUT / "all_reduce.svg").write_text(plot(sums))


if __name__ == "__main__":
    main()
