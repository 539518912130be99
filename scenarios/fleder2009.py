"""Fleder and Hosanagar (2009): recommenders and sales diversity, and claims F1 to F3.

Run it with `recmarket reproduce fleder2009`. docs/results/reproduction.md has the details.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import market
from market import Claim, Draws, Test, charts, estimate
from strategies import History, Schedule, Scorer

TITLE = "Fleder and Hosanagar (2009): recommenders and sales diversity"
NOTE = (
    "We have no copy of the paper. The model follows a third party's port, and the sizes and the "
    "Gini figures are from memory. r1 shows the neighbours' best seller; r2 discounts popularity."
)
STEPS = 200  # without a recommender, and then as many with one
NEIGHBOR_COUNT = 10
SALIENCE = 5  # added to the utility of a recommended item
MIN_DIFFERENCE = 0.02
CLAIMS = ("F1", "F2", "F3")


class PlanePreferences(market.Preferences):
    """Consumers and items as standard normal points in a plane.

    Attributes:
        distances: The distance from each consumer to each item, `(n_consumers, n_items)`.
        is_aware: Whether each consumer knows each item, `(n_consumers, n_items)`. At the start,
            that is likely for central items, and less so for items near the consumer.
    """

    distances: Any
    is_aware: Any

    def draw(self, n_consumers: int, n_items: int, draws: Draws) -> "PlanePreferences":
        rng = draws.generator()
        consumer_points = rng.normal(size=(n_consumers, 1, 2))
        item_points = rng.normal(size=(n_items, 2))
        preferences = PlanePreferences()
        preferences.distances = np.linalg.norm(consumer_points - item_points, axis=-1)
        centrality = np.exp(-(item_points**2).sum(axis=1) / 0.35)
        proximity = np.exp(-(preferences.distances**2) / (0.35 / 3))
        preferences.is_aware = rng.random(proximity.shape) < 0.75 * centrality + 0.25 * proximity
        return preferences

    def utility(self, consumers: Any, items: Any) -> Any:
        return -10 * np.log(self.distances[consumers, items])


class AwarenessChoice:
    """Logit choice among the items that the consumer is aware of or is recommended."""

    def choose(self, world: Any, shoppers: market.Shoppers, draws: Draws) -> Any:
        consumers = shoppers.consumers
        items = np.arange(world.n_items)
        is_recommended = shoppers.slates == items
        is_candidate = world.preferences.is_aware[consumers] | is_recommended
        utility = world.preferences.utility(consumers[:, None], items)
        gumbel_noise = -np.log(-np.log(draws.uniforms(consumers, world.n_items)))
        values = utility + np.where(is_recommended, SALIENCE, 0) + gumbel_noise
        best_items = np.where(is_candidate, values, -np.inf).argmax(axis=1)
        return np.where(is_candidate.any(axis=1), best_items, -1)


def update_awareness(world: Any, outcome: market.Outcome, draws: Draws) -> None:
    """Make consumers permanently aware of their recommendations, and log each one's item count."""
    is_aware = world.preferences.is_aware
    is_aware[outcome.impressions.consumers, outcome.impressions.items] = True
    world.note("aware", consumers=np.arange(len(is_aware)), values=is_aware.sum(axis=1))


@market.metric(running=True)
def awareness(log: market.Log) -> pl.DataFrame:
    """The mean number of items that a consumer is aware of."""
    return market.by_step(log, log.scan("changes").filter(change="aware"), pl.col("value").mean())


class NeighborSales(Scorer):
    """Each item's sales among the nearest consumers, by the cosine of their purchase counts.

    Args:
        discounted: Whether to divide by the item's total sales.
    """

    fallback = False

    def __init__(self, discounted: bool = False) -> None:
        self.discounted = discounted

    def score(self, history: History, consumers: Any, rng: np.random.Generator) -> Any:
        counts = history.counts.toarray()
        unit_vectors = counts / np.linalg.norm(counts, axis=1, keepdims=True).clip(1)
        # Rounded, so that equal cosines tie on any processor.
        cosines = (unit_vectors[consumers] @ unit_vectors.T).round(9)
        cosines[np.arange(len(consumers)), consumers] = -1
        neighbors = np.lexsort((rng.random(cosines.shape), -cosines))[:, :NEIGHBOR_COUNT]
        sales = counts[neighbors].sum(axis=1)
        sales[sales == 0] = np.nan
        return sales / counts.sum(axis=0) if self.discounted else sales


def reproduce(
    output_directory: Path,
    claims: Collection[str] = CLAIMS,
    with_figures: bool = True,
    **study_options: Any,
) -> market.Reproduction:
    """Run the strategies that `claims` need. `study_options` go to `market.compare`."""
    scenario = market.Scenario(
        name="fleder2009",
        steps=2 * STEPS,
        objective="gini",
        items=market.Items(count=50),
        taste=PlanePreferences(),
        consumers=market.Consumers(count=50, repeats=True, choice=AwarenessChoice()),
        site=market.Site(slate=1),
        dynamics={"awareness": update_awareness},
    )
    baseline = Schedule.of("none")
    strategies = {
        "none": baseline,
        "r1": baseline.then(NeighborSales(discounted=False), step=STEPS + 1),
    }
    if "F2" in claims:
        strategies["r2"] = baseline.then(NeighborSales(discounted=True), step=STEPS + 1)
    study = market.compare(
        scenario,
        strategies,
        metrics=[awareness, "distinct_items", "step_coverage", "mean_popularity"],
        window=(STEPS + 1, None),
        out=output_directory / "runs",
        **study_options,
    )
    figures = _plot_figures(study) if with_figures else {}
    return market.Reproduction(TITLE, NOTE, list(_iter_claims(claims, study)), figures)


def _plot_figures(study: market.Study) -> dict[str, Any]:
    return {
        "The Gini coefficient of sales since the recommender began": charts.curves(study),
        "Sales by item": charts.long_tail(study),
        "Items that a consumer knows of": charts.curves(study, "awareness"),
        "Different items that a consumer has bought": charts.curves(study, "distinct_items"),
        "The share of the catalogue shown in a step": charts.curves(study, "step_coverage"),
        "Earlier sales of the items shown": charts.curves(study, "mean_popularity"),
    }


def _iter_claims(claims: Collection[str], study: market.Study) -> Iterator[Claim]:
    def estimate_difference(metric: str, strategy: str, baseline: str) -> market.Estimate:
        return estimate(study.per_seed(strategy, metric) - study.per_seed(baseline, metric))

    reading = "as ported"
    difference = estimate_difference("gini", "r1", "none")
    tests = [Test("Gini, r1 less none", difference, above=MIN_DIFFERENCE)]
    yield Claim("F1", "r1 raises the Gini coefficient of sales", reading, tests)

    tests = [
        Test(f"Gini under {name}", estimate(study.per_seed(name)), gini - 0.05, gini + 0.05)
        for name, gini in {"none": 0.72, "r1": 0.82}.items()
    ]
    yield Claim("F1", "It rises from about 0.72 to about 0.82", reading, tests)

    if "F2" in claims:
        difference = estimate_difference("gini", "r1", "r2")
        tests = [Test("Gini, r1 less r2", difference, above=MIN_DIFFERENCE)]
        remark = f"Gini, r2 less none: {estimate_difference('gini', 'r2', 'none')}"
        yield Claim("F2", "Discounting by popularity raises it less", reading, tests, remark)

    difference = estimate_difference("awareness", "r1", "none")
    tests = [Test("items known, r1 less none", difference, above=0)]
    difference = estimate_difference("distinct_items", "r1", "none")
    remark = f"different items bought, r1 less none: {difference}"
    yield Claim("F3", "Consumers become aware of more items, even so", reading, tests, remark)
