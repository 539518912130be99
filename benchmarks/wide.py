"""The cost of every strategy, dynamic, metric and command, to find the disproportionate ones."""

import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

import market
import strategies
from benchmarks.measurement import (
    Overrides,
    measure_call,
    measure_command,
    print_header,
    print_row,
    run_with_log,
)
from market.measures.compute import resolve_metrics

SIZES = {
    "300 x 700, 60 steps": {
        "consumers.count": 300,
        "items.count": 700,
        "steps": 60,
        "consumers.purchase_probability": 0.6,
    },
    "3 visitors a step, 1,000 steps": {
        "consumers.count": 3000,
        "items.count": 1500,
        "steps": 1000,
        "consumers.purchase_probability": 0.001,
    },
    "30,000 x 3,000, 30 steps": {
        "consumers.count": 30_000,
        "items.count": 3000,
        "steps": 30,
        "consumers.purchase_probability": 0.15,
    },
}
FEATURES = {
    "nothing": {},
    "launches": {"dynamics.launches.rate": 1},
    "retirements": {"dynamics.retirements.rate": 1},
    "arrivals": {"dynamics.arrivals.rate": 2},
    "churn": {"dynamics.churn.leave": 0.1, "dynamics.churn.slow": 0.1},
    "drift": {"dynamics.drift.rate": 0.05},
    "boredom": {"dynamics.boredom.strength": 0.2},
    "logit choice": {"consumers.choice": {"kind": "logit", "nothing": 1}},
    "baskets and repeats": {"consumers.basket": 3, "consumers.repeats": True},
}
MARKETS = {"category": "umeda2009-2", "vector": "yamashita2009"}
REQUIRED_OVERRIDES = {
    "buy-again": {"consumers.repeats": True},
    "content": {"items.feature_noise": 0.5},
    "fair": {"sellers.count": 20},
    "linucb": {"consumers.feature_noise": 0.5},
}
LOG_COMMANDS = [
    "metrics",
    "metrics --metric all",
    "metrics --by item",
    "metrics --by visit",
    "events --format json",
    "events --consumer 7",
    "report",
    "verify",
]


def main() -> None:
    print_run_table()
    with tempfile.TemporaryDirectory() as directory:
        print()
        print_log_table(Path(directory))
        print()
        print_command_table(Path(directory))


def print_run_table() -> None:
    print_header("Seconds, category / vector taste", *SIZES)
    for name, (strategy, overrides) in build_run_cases().items():
        cells = []
        for size in SIZES.values():
            times = [
                time_run(scenario, strategy, size | overrides) for scenario in MARKETS.values()
            ]
            cells.append(" / ".join(f"{seconds:.2f}" for seconds in times))
        print_row(name, *cells)


def build_run_cases() -> dict[str, tuple[str, Overrides]]:
    """Return the strategy and the overrides of each row, by its label."""
    cases = {
        f"`{info.name}`": (info.name, REQUIRED_OVERRIDES.get(info.name, {}))
        for info in strategies.available()
        if info.name not in ("cornac", "lenskit")  # whose time is the library's
    }
    for name, overrides in FEATURES.items():
        cases[f"`popular` with {name}"] = "popular", overrides
    return cases


def print_log_table(directory: Path) -> None:
    print_header("Command, on that category market's log", *SIZES)
    logs = [
        market.run("umeda2009-trends", values=size | {"items.price": 5}, out=directory / str(index))
        for index, size in enumerate(SIZES.values())
    ]
    for command in LOG_COMMANDS:
        print_row(f"`{command}`", *(measure_command(*command.split(), log.folder) for log in logs))
    print_row("the slowest metric, from Python", *map(find_slowest_metric, logs))


def print_command_table(directory: Path) -> None:
    print_header("Command", "Cost")
    print_row("`check user-cf`", measure_command("check", "user-cf"))
    abtest_cost = measure_command("abtest", "shared-history", "user-cf", "item-cf")
    print_row("`abtest shared-history`, 120 runs", abtest_cost)
    for row_count in 100_000, 10_000_000:
        ratings = write_ratings_file(directory, row_count)
        history = directory / f"history{row_count}"
        import_cost = measure_command("import", ratings, "--out", history)
        print_row(f"`import`, {row_count:,} rows", import_cost)
        print_row(f"`fit`, {row_count:,} rows", measure_command("fit", history))


def time_run(scenario: str, strategy: str, overrides: Overrides) -> float:
    workload = partial(run_with_log, scenario, strategy, **overrides)
    small_market = {"steps": 3, "consumers.count": 300, "consumers.purchase_probability": 0.5}
    return measure_call(workload, partial(workload, **small_market)).seconds


def find_slowest_metric(log: market.Log) -> str:
    """Return the name and the time of the slowest built-in metric on `log`."""
    durations = {}
    for metric in resolve_metrics(log, "all"):
        start_time = time.perf_counter()
        market.metrics(log, metric)
        durations[metric.name] = time.perf_counter() - start_time
    name = max(durations, key=durations.__getitem__)
    return f"{name} {durations[name]:.2f} s"


def write_ratings_file(directory: Path, row_count: int) -> Path:
    rng = np.random.default_rng(0)
    columns = {
        "user": rng.integers(0, row_count // 50, row_count),
        "item": (int(np.sqrt(row_count) * 6) * rng.random(row_count) ** 2).astype(int),
        "rating": rng.integers(1, 6, row_count),
        "timestamp": 1_600_000_000 + rng.integers(0, 30_000_000, row_count),
    }
    path = directory / f"ratings{row_count}.csv"
    pl.DataFrame(columns).write_csv(path)
    return path
