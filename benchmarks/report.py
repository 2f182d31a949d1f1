"""The benchmark's tables and the README's chart."""

from typing import Any

from .servers import Setting
from .workloads import HERE, ROWS, Row

Result = dict[str, Any]


def speed(row: Row, run: Result) -> float:
    return 1 / run["median_ms"] if row.by_latency else run["per_s"]


def best_settings(row: Row, surveyed: list[Result]) -> list[Result]:
    """Each peer at its best setting for this row, the fastest peer first."""
    entries = [entry for entry in surveyed if row.name in entry["rows"]]
    best: dict[str, Result] = {}
    for entry in sorted(entries, key=lambda entry: -speed(row, entry["rows"][row.name])):
        best.setdefault(entry["server"], entry)
    return list(best.values())


def write(results: Result) -> None:
    print("| Row | Server | Requests/s | Median ms | p99 ms | Memory MB | Start s | Survey |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    ratios, notes = {}, []
    # A busy host can halve one reading, so the best of all workloads counts.
    rate = max(final["rehost"].get("matrix_rate", 0) for final in results["final"].values())
    for row in (row for row in ROWS if row.name in results["final"]):
        final = results["final"][row.name]
        own = final["rehost"]
        print(_line(row.name, "**rehost**", own, own), "|")
        for entry in best_settings(row, list(results["survey"].values())):
            name, alone = entry["server"], entry["rows"][row.name]
            label = f"{name}, {Setting(**entry['setting'])}{'' if name in final else ' (survey)'}"
            figure = f"{alone['median_ms']:.1f} ms" if row.by_latency else f"{alone['per_s']:.1f}/s"
            print(_line("", label, final.get(name, alone), entry), figure, "|")
        if peers := {name: speed(row, run) for name, run in final.items() if name != "rehost"}:
            best = max(peers, key=peers.__getitem__)
            ratios[row.name] = speed(row, own) / peers[best], best
            ratio = (
                f"{1 / ratios[row.name][0]:.2f}x the latency"
                if row.by_latency
                else f"{ratios[row.name][0]:.2f}x"
            )
            share = (
                f", {own['matrix_done'] / rate:.0%} of {rate:.0f} GFLOP/s"
                if "matrix_done" in own
                else ""
            )
            notes.append(f"{row.name}: {ratio} of {best}{share}")
        notes.append(f"  replica {own['replica_mb']:.0f} MB, ingress {own['ingress_mb']:.0f} MB")
    for key, entry in results["survey"].items():
        if entry["server"] == "Ray Serve" and entry["setting"]["workers"] == 1:
            notes.append(
                f"A plain replica for {key.partition('|')[0]} holds {entry['replica_mb']:.0f} MB"
            )
    print("", *notes, sep="\n")
    if len(ratios) == len(ROWS):
        _draw(ratios)


def _line(row: str, server: str, run: Result, process: Result) -> str:
    figures = f"{run['per_s']:.1f} | {run['median_ms']:.1f} | {run['p99_ms']:.1f}"
    costs = f"{process['memory_mb']:.0f} | {process['startup_s']:.0f}"
    return f"| {row} | {server} | {figures} | {costs} |"


def _draw(ratios: dict[str, tuple[float, str]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    values = [ratio for ratio, _ in ratios.values()]
    bars = axes.barh(
        list(ratios), values, color=["#2a6fb0" if value >= 1 else "#999999" for value in values]
    )
    axes.bar_label(
        bars,
        [f"{ratio:.2f}x {peer}" for ratio, peer in ratios.values()],
        padding=4,
        backgroundcolor="white",
    )
    axes.axvline(1, color="#444444", linewidth=0.8, zorder=1)
    axes.set(
        xlim=(0, max(values) * 1.7), xlabel="Speed against the fastest other server on that row"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(HERE.parent / "docs/speed.png", dpi=110)
