"""Print the table in docs/results/: every built-in on the bundled markets."""

import argparse
import time

import market

STRATEGIES = [
    "random",
    "popular",
    "user-cf",
    "item-cf",
    "blend",
    "diverse",
    "ease",
    "implicit",
    "mf",
    "oracle",
]
MARKETS = {
    "yamashita2009": ("yamashita2009", {}),
    "two-peak": ("yamashita2009", {"taste.preferences": "two-peak"}),
    **{name: (name, {}) for name in market.scenarios() if name.startswith(("yamashita", "umeda"))},
    "feedback-loop": ("feedback-loop", {}),
    "living-shop": ("living-shop", {}),
}
TIMED_MARKETS = ["yamashita2009", "umeda2009-4"]


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_results(name: str, seeds: int, jobs: int | None) -> None:
    scenario, overrides = MARKETS[name]
    study = market.compare(
        scenario, STRATEGIES, values=overrides, seeds=seeds, jobs=jobs, sensitivity=False
    )
    if study.failures:
        raise SystemExit("\n".join(study.failures))
    cells = []
    for strategy in STRATEGIES:
        mean, _, high = market.estimate(study.per_seed(strategy))
        decimals = 3 if mean < 10 else 0
        cells.append(f"{mean:,.{decimals}f} ±{high - mean:,.{decimals}f}")
    print_row(f"{name}, {study.objective}", *cells)


def print_times(name: str) -> None:
    scenario, overrides = MARKETS[name]
    cells = []
    for strategy in STRATEGIES:
        market.run(scenario, strategy, values=overrides | {"steps": 3})  # imports and compiles
        start_time = time.perf_counter()
        market.run(scenario, strategy, values=overrides)
        cells.append(f"{time.perf_counter() - start_time:.1f}")
    print_row(f"{name}, seconds", *cells)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--markets", nargs="*", choices=MARKETS, default=list(MARKETS))
    parser.add_argument("--timed", nargs="*", choices=MARKETS, default=TIMED_MARKETS)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--jobs", type=int)
    options = parser.parse_args()

    print_row("Market", *(f"`{strategy}`" for strategy in STRATEGIES))
    print_row("---", *["---:"] * len(STRATEGIES))
    for name in options.markets:
        print_results(name, options.seeds, options.jobs)
    for name in options.timed:
        print_times(name)


if __name__ == "__main__":
    main()
