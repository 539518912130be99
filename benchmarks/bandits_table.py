"""Print the tables in docs/results/: clicks on `storefront`, and the exposure of new items."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

import market
from benchmarks.measurement import print_header, print_row
from strategies import History, Scorer

SEEDS = range(10)
NEW_ITEM_STEPS = 3  # for which an item counts as new
CLICK_MODELS = {"As bundled": {}, "Cascade": {"consumers.choice.examination": "cascade"}}
LAUNCHES = {"dynamics.launches.rate": 5}


class Newest(Scorer):
    """The most recently launched items for every consumer, as a control for exposure alone."""

    steps_on_sale: Any = 0

    def score(self, history: History, consumers: np.ndarray, rng: np.random.Generator) -> Any:
        self.steps_on_sale = self.steps_on_sale + history.eligibility.on_sale
        return -self.steps_on_sale


def main() -> None:
    print_header("Clicks a step", *CLICK_MODELS)
    for strategy in "random", "popular", "thompson", "item-cf", "linucb", "content", "oracle":
        results = [measure_clicks(strategy, seed) for seed in SEEDS]
        print_row(f"`{strategy}`", *format_estimates(results))
    print()
    print_header(
        "For each new item", "Shown to one who wants it", "Share of its impressions", "Clicks"
    )
    for strategy in "random", "item-cf", "content", Newest:
        name = "Newest first" if strategy is Newest else f"`{strategy}`"
        results = [measure_new_items(strategy, seed) for seed in SEEDS]
        print_row(name, *format_estimates(results))


def format_estimates(results_by_seed: Sequence[Sequence[float]]) -> Iterator[str]:
    """Format each column's mean over seeds, with the half-width of its interval."""
    for samples in zip(*results_by_seed, strict=True):
        mean, _, high = market.estimate(samples)
        decimals = 0 if mean > 100 else 2
        yield f"{mean:,.{decimals}f} ±{high - mean:,.{decimals}f}"


def measure_clicks(strategy: str, seed: int) -> list[float]:
    """Return the clicks per step under each click model."""
    logs = (
        market.run("storefront", strategy, seed, values=overrides)
        for overrides in CLICK_MODELS.values()
    )
    return [log.impressions["clicked"].sum() / log.last_step for log in logs]


def measure_new_items(strategy: Any, seed: int) -> list[float]:
    """Return a new item's relevant impressions, their share of its impressions, and its clicks."""
    log = market.run("storefront", strategy, seed, values=LAUNCHES)
    last_launch = log.last_step + 1 - NEW_ITEM_STEPS
    new_items = log.items.filter(pl.col("launched").is_between(1, last_launch))
    impressions = log.impressions.filter(placement="home").join(new_items, "item")
    impressions = impressions.filter(pl.col("step") < pl.col("launched") + NEW_ITEM_STEPS)
    is_relevant = impressions["relevant"]
    return [
        is_relevant.sum() / len(new_items),
        is_relevant.mean(),
        impressions["clicked"].sum() / len(new_items),
    ]


if __name__ == "__main__":
    main()
