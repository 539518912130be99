"""The cost of large markets, at purchase probability 0.1, with the log written to disk."""

import tempfile
from functools import partial

from benchmarks.measurement import (
    Cost,
    Overrides,
    format_set_options,
    measure_call,
    measure_command,
    print_header,
    print_row,
    run_with_log,
)


def make_size_overrides(consumers: int, items: int, steps: int = 50) -> Overrides:
    """Return the overrides for a market of this size."""
    return {
        "consumers.count": consumers,
        "items.count": items,
        "steps": steps,
        "consumers.purchase_probability": 0.1,
    }


CORE_STRATEGIES = ["random", "popular", "user-cf", "item-cf"]
# Buyers are price-sensitive, so the few cheapest items get most of the sales.
BLOCKBUSTERS = {
    "consumers.choice": {"kind": "logit", "influence": 0.0, "price_sensitivity": 3},
    "items.price": 10,
    "items.price_spread": 1,
}
THREADING_CASES = {
    "Even sales, 100,000 x 10,000": (
        "umeda2009-2",
        make_size_overrides(100_000, 10_000),
        ["user-cf", "item-cf"],
    ),
    "Blockbusters, 100,000 x 10,000": (
        "umeda2009-2",
        make_size_overrides(100_000, 10_000) | BLOCKBUSTERS,
        ["user-cf"],
    ),
    "Ratings, 50,000 x 10,000": (
        "yamashita2009",
        make_size_overrides(50_000, 10_000, 20),
        ["user-cf"],
    ),
    "`living-shop`, 20,000 x 20,000": (
        "living-shop",
        make_size_overrides(20_000, 20_000, 20),
        ["user-cf"],
    ),
}
LARGE_CASES = {
    "A million consumers, `user-cf`": ("umeda2009-2", "user-cf", 10**6),
    "Ten million consumers, `user-cf`": ("umeda2009-2", "user-cf", 10**7),
    "100,000 consumers in `living-shop`, `user-cf`": ("living-shop", "user-cf", 10**5),
}


def main() -> None:
    print_header("Strategy", "Sales", "10,000 x 1,000", "100,000 x 10,000", "Time")
    for sales, overrides in ("even", {}), ("blockbusters", BLOCKBUSTERS):
        for strategy in CORE_STRATEGIES:
            print_row(f"`{strategy}`", sales, *measure_growth(strategy, overrides))

    print()
    print_header("Vector taste, 20,000 x 5,000", "Cost")
    for strategy in CORE_STRATEGIES:
        print_row(
            f"`{strategy}`",
            measure_run("yamashita2009", strategy, make_size_overrides(20_000, 5000)),
        )

    print()
    print_header("Market", "Strategy", "One thread", "Two", "Gain")
    for name, (scenario, overrides, strategies) in THREADING_CASES.items():
        for strategy in strategies:
            print_row(name, f"`{strategy}`", *measure_speedup(scenario, strategy, overrides))

    print()
    print_header("20 steps, 100,000 items", "`run`", "`metrics`")
    for name, (scenario, strategy, consumers) in LARGE_CASES.items():
        print_row(name, *measure_run_and_metrics(scenario, strategy, consumers))


def measure_run(
    scenario: str, strategy: str, overrides: Overrides, *, repeats: int = 1, threads: int = 1
) -> Cost:
    workload = partial(run_with_log, scenario, strategy, **overrides)
    warm_up = partial(workload, **make_size_overrides(10_000, 1000, 10))
    return measure_call(workload, warm_up, repeats=repeats, threads=threads)


def measure_growth(strategy: str, overrides: Overrides) -> tuple[Cost, Cost, str]:
    """Return the costs of a market and of one ten times its size, and the ratio of their times."""
    small, large = (
        measure_run(
            "umeda2009-2", strategy, make_size_overrides(size, size // 10) | overrides, repeats=3
        )
        for size in (10_000, 100_000)
    )
    return small, large, f"{large.seconds / small.seconds:.1f} times"


def measure_speedup(scenario: str, strategy: str, overrides: Overrides) -> tuple[str, str, str]:
    """Return the formatted times on one thread and on two, and their ratio."""
    # The thread counts alternate, so that load affects both equally.
    durations = [
        [measure_run(scenario, strategy, overrides, threads=count).seconds for count in (1, 2)]
        for _ in range(2)
    ]
    serial, parallel = map(min, zip(*durations, strict=True))
    return f"{serial:.3g} s", f"{parallel:.3g} s", f"{serial / parallel:.2f} times"


def measure_run_and_metrics(scenario: str, strategy: str, consumers: int) -> tuple[Cost, Cost]:
    overrides = make_size_overrides(consumers, 10**5, 20) | {"consumers.browse_probability": 0}
    with tempfile.TemporaryDirectory() as directory:
        options = ["--strategy", strategy, *format_set_options(overrides), "--out", directory]
        run_cost = measure_command("run", scenario, *options)
        return run_cost, measure_command("metrics", directory)
