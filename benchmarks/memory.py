"""A run's estimated and measured peak memory, with each component in turn as the largest."""

from functools import partial
from typing import Any

from benchmarks.measurement import Overrides, measure_call, print_header, print_row, run_with_log

RATED = "yamashita2009"
ORDERS = "umeda2009-2"
CLICKS = {"consumers.choice": {"kind": "clicks"}, "site.slate": 10, "site.product.slate": 4}


def make_overrides(
    consumers: int,
    items: int,
    steps: int = 2,
    purchase_probability: float = 0.1,
    prior_ratings: int = 0,
    **overrides: Any,
) -> Overrides:
    """Return a market's overrides. Write any other dotted key as `taste__dimensions`."""
    return {
        "consumers.count": consumers,
        "items.count": items,
        "steps": steps,
        "consumers.purchase_probability": purchase_probability,
        "consumers.prior_ratings": prior_ratings,
    } | {key.replace("__", "."): value for key, value in overrides.items()}


CASES = {
    "A paper's market": (RATED, "user-cf", {}),
    "Consumers": (ORDERS, "random", make_overrides(3_000_000, 1000, purchase_probability=0.001)),
    "Items": (ORDERS, "popular", make_overrides(1000, 10_000_000)),
    "Prior purchases": (ORDERS, "random", make_overrides(50_000, 10_000, prior_ratings=100)),
    "Purchases": (ORDERS, "none", make_overrides(10_000, 10_000, 50, 1.0, consumers__basket=20)),
    "Visitors": (
        ORDERS,
        "random",
        make_overrides(500_000, 1000, purchase_probability=1.0, site__slate=1),
    ),
    "Impressions": (
        ORDERS,
        "random",
        make_overrides(50_000, 1000, purchase_probability=1.0, site__slate=100),
    ),
    "Product pages": (
        RATED,
        "random",
        make_overrides(100_000, 300, purchase_probability=1.0) | CLICKS,
    ),
    "Dimensions": (RATED, "random", make_overrides(20, 100_000, taste__dimensions=1000)),
    "Categories": (ORDERS, "random", make_overrides(100_000, 1000, taste__categories=1000)),
    "Boredom": (RATED, "random", make_overrides(100_000, 1000, 10, dynamics__boredom__kinds=1000)),
    "Drift": (
        RATED,
        "random",
        make_overrides(30_000, 10, 2, 1.0, taste__dimensions=1000, dynamics__drift__rate=0.1),
    ),
    "`oracle`": (RATED, "oracle", make_overrides(200, 2_000_000)),
    "`user-cf`": (
        ORDERS,
        "user-cf",
        make_overrides(50_000, 30_000, purchase_probability=0.01, prior_ratings=100),
    ),
    "`user-cf`, dense": (
        RATED,
        "user-cf",
        make_overrides(2300, 500, purchase_probability=1.0, prior_ratings=50),
    ),
    "`item-cf`, ratings": (RATED, "item-cf", make_overrides(4500, 30_000, prior_ratings=200)),
    "`item-cf`, purchases": (
        ORDERS,
        "item-cf",
        make_overrides(5000, 20_000, 10, consumers__basket=100),
    ),
    "`blend`": (RATED, "blend", make_overrides(3000, 20_000, prior_ratings=150)),
    "`diverse`": (ORDERS, "diverse,base=item-cf", make_overrides(3000, 20_000, prior_ratings=150)),
    "`ease`": (ORDERS, "ease", make_overrides(2000, 5000, prior_ratings=50)),
    "`mf`": (ORDERS, "mf,factors=40,sweeps=1", make_overrides(200, 30_000, prior_ratings=100)),
    "`content`": (
        RATED,
        "content",
        make_overrides(
            100_000, 1000, purchase_probability=0.01, taste__dimensions=200, items__feature_noise=1
        ),
    ),
    "`thompson`": (ORDERS, "thompson", make_overrides(10_000, 100, 20, 1.0, site__slate=50)),
    "`linucb`": (
        RATED,
        "linucb",
        make_overrides(2000, 5000, taste__dimensions=60, consumers__feature_noise=1),
    ),
    "`implicit`": (
        ORDERS,
        "implicit,factors=300,iterations=1",
        make_overrides(200_000, 1000, purchase_probability=0.001),
    ),
}


def main() -> None:
    # Measure before estimating, because a worker's peak memory starts from that of this process.
    peaks = [
        measure_call(partial(run_with_log, scenario, strategy, **overrides)).megabytes
        for scenario, strategy, overrides in CASES.values()
    ]
    print_header("Largest part", "Estimated, MB", "Used, MB", "Ratio")
    for (name, case), peak in zip(CASES.items(), peaks, strict=True):
        estimate = estimate_megabytes(*case)
        print_row(name, f"{estimate:,.0f}", f"{peak:,.0f}", f"{estimate / peak:.2f}")


def estimate_megabytes(scenario: str, strategy: str, overrides: Overrides) -> float:
    from market.simulation.run_config import build_run_config

    return build_run_config(scenario, strategy, overrides).estimate_memory().total_bytes / 1e6
