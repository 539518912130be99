"""Chaney, Stewart and Engelhardt (2018): algorithmic confounding, and claims C1 to C3.

Run it with `recmarket reproduce chaney2018`. docs/results/reproduction.md has the details.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

import market
from market import Claim, Draws, Study, Test, charts, estimate
from strategies import History, Reranker, Schedule

TITLE = "Chaney, Stewart and Engelhardt (2018): algorithmic confounding"
NOTE = (
    "We have no copy of the paper. The model follows the replication by the authors of T-RECS. "
    "The two readings are of where on the slate the step's new items go."
)
READINGS = {"alternate places": True, "random places": False}  # the value of `alternate`
LEARNING_STRATEGIES = {
    "popular": "popular",
    "content": "content",
    "mf": "mf,factors=20,curiosity=0,alpha=10",
}
BASE_STRATEGIES = {"ideal": "oracle", "random": "random", **LEARNING_STRATEGIES}
STEPS = 100
WARMUP_STEPS = {"repeated": 10, "single": 50}  # by type of training
MIN_DIFFERENCE = 0.02
CLAIMS = ("C1", "C2", "C3")


class AttributePreferences(market.Preferences):
    """Dirichlet preferences over 20 attributes. Most of an item's weight is on one attribute.

    Attributes:
        true_utility: Each item's utility to each consumer, `(n_consumers, n_items)`.
        known_utility: The part of `true_utility` that the consumer knows before choosing.
    """

    true_utility: Any
    known_utility: Any

    def draw(self, n_consumers: int, n_items: int, draws: Draws) -> "AttributePreferences":
        rng = draws.generator()

        def sample_beta(mean: Any) -> Any:
            concentration = mean * (1 - mean) / 1e-5**2 - 1  # for a standard deviation of 0.00001
            shape = (n_consumers, n_items)
            return rng.beta(mean * concentration, (1 - mean) * concentration, shape)

        consumer_weights = rng.dirichlet(10 * rng.dirichlet(np.ones(20)), n_consumers)
        item_weights = rng.dirichlet(0.1 * rng.dirichlet(np.full(20, 100)), n_items)
        preferences = AttributePreferences()
        preferences.item_points = item_weights
        preferences.item_features = item_weights
        preferences.true_utility = sample_beta((consumer_weights @ item_weights.T).clip(1e-9))
        preferences.known_utility = preferences.true_utility * sample_beta(0.98)
        return preferences

    def utility(self, consumers: Any, items: Any) -> Any:
        return self.true_utility[consumers, items]


class RankDiscountedChoice:
    """Shoppers buy the slate's item with the highest `rank ** -0.8 * known_utility`."""

    def choose(self, world: Any, shoppers: market.Shoppers, draws: Draws) -> Any:
        slates = shoppers.slates
        utility = world.preferences.known_utility[shoppers.consumers[:, None], slates]
        discounts = np.arange(1, slates.shape[1] + 1) ** -0.8
        best_positions = (np.where(slates >= 0, utility, 0) * discounts).argmax(axis=1)
        return slates[np.arange(len(slates)), best_positions]


class NewItemInterleaver(Reranker):
    """The base's ranking of the items that it was trained on, interleaved with the step's new ones.

    Args:
        base: The spec of the strategy that ranks the old items.
        warmup_steps: The number of steps before the first training.
        retrain: Whether to train again on every later step.
        alternate: Whether new items take every second position, instead of random positions.
    """

    fallback = False
    warm_start = True

    def __init__(self, base: str, warmup_steps: int, retrain: bool, alternate: bool) -> None:
        super().__init__(base=base)
        self.warmup_steps = warmup_steps
        self.retrain = retrain
        self.alternate = alternate

    def recommend(self, history: History, consumers: Any, k: int, rng: np.random.Generator) -> Any:
        step = history.step
        if step <= self.warmup_steps:
            cutoff = 1
        elif self.retrain:
            cutoff = step
        else:
            cutoff = self.warmup_steps + 1
        launch_steps = history.attributes["launched"].clip(1)
        is_trained = launch_steps < cutoff
        depth = k + (launch_steps >= cutoff).sum()
        old_items = self.ranker.recommend(history.before(cutoff), consumers, depth, rng)
        old_items = np.where((old_items >= 0) & is_trained[old_items], old_items, -1)
        old_ranks = np.where(old_items >= 0, (old_items >= 0).cumsum(axis=1), np.inf)

        new_items = np.tile(np.flatnonzero(launch_steps == step), (len(consumers), 1))
        uniform_samples = rng.random(new_items.shape)
        if self.alternate:
            new_ranks = uniform_samples.argsort() + 1.5
        else:
            new_ranks = uniform_samples * (is_trained.sum() + 1)
        order = np.hstack([old_ranks, new_ranks]).argsort()[:, :k]
        return np.take_along_axis(np.hstack([old_items, new_items]), order, axis=1)


def reproduce(
    output_directory: Path,
    claims: Collection[str] = CLAIMS,
    with_figures: bool = True,
    **study_options: Any,
) -> market.Reproduction:
    """Run the studies that `claims` need. `study_options` go to `market.compare`."""
    scenario = market.Scenario(
        name="chaney2018",
        steps=STEPS,
        objective="utility",
        items=market.Items(count=10 * STEPS),
        taste=AttributePreferences(),
        consumers=market.Consumers(count=100, choice=RankDiscountedChoice()),
        site=market.Site(slate=50),
        dynamics={"launches": market.Launches(rate=10)},
    )
    results: list[Claim] = []
    figures = {}
    for reading, alternate in READINGS.items():
        studies = {}
        for training, warmup_steps in WARMUP_STEPS.items():
            retrain = training == "repeated"
            if not retrain and "C2" not in claims:
                continue
            parameters = {"warmup_steps": warmup_steps, "retrain": retrain, "alternate": alternate}
            strategies = {
                name: Schedule.of(NewItemInterleaver, base=base, **parameters)
                for name, base in BASE_STRATEGIES.items()
                if name != "random" or with_figures or (retrain and "C1" in claims)
            }
            directory = output_directory / f"{training}-{reading.split()[0]}"
            study = market.compare(
                scenario, strategies, metrics="jaccard", out=directory, **study_options
            )
            studies[training] = _add_homogeneity(study, STEPS if retrain else warmup_steps)
            if with_figures:
                for metric in "homogeneity", "utility":
                    caption = f"{metric.capitalize()} with {training} training ({reading})"
                    figures[caption] = charts.curves(studies[training], metric)
        results += _iter_claims(claims, reading, studies)
    results.sort(key=lambda claim: claim.name)
    return market.Reproduction(TITLE, NOTE, results, figures)


def _add_homogeneity(study: Study, last_training_step: int) -> Study:
    @market.metric(running=True)
    def homogeneity(log: market.Log) -> pl.DataFrame:
        """The Jaccard index of the strategy's pairs, minus their index under the ideal."""
        base = log.manifest.strategies[0]["parameters"]["base"]
        partners = _find_partners(log, base, last_training_step)
        ideal = market.paired_jaccard(study.log("ideal", log.manifest.seed), partners)
        return market.paired_jaccard(log, partners).with_columns(pl.col("value") - ideal["value"])

    return study.with_metrics(homogeneity)


def _find_partners(log: market.Log, base: str, last_training_step: int) -> Any:
    """Find each consumer's nearest neighbor, by the cosine of the base strategy's profiles."""
    if base not in (BASE_STRATEGIES["content"], BASE_STRATEGIES["mf"]):
        return np.roll(log.consumers["consumer"], 1)  # without profiles, the pairing is arbitrary
    purchases = log.purchases.filter(pl.col("step") <= last_training_step)
    interactions = np.zeros((len(log.consumers), len(log.items)))
    interactions[purchases["consumer"], purchases["item"]] = 1
    if base == BASE_STRATEGIES["content"]:
        profiles = interactions @ np.array(log.items["point"].to_list())
    else:
        profiles = interactions @ np.linalg.svd(interactions, full_matrices=False).Vh[:20].T
    profiles /= np.linalg.norm(profiles, axis=1, keepdims=True)
    cosines = profiles @ profiles.T
    np.fill_diagonal(cosines, -np.inf)
    return cosines.argmax(axis=1)


def _iter_claims(
    claims: Collection[str], reading: str, studies: dict[str, Study]
) -> Iterator[Claim]:
    repeated = studies["repeated"]

    def compare_to_ideal(name: str, metric: str, **options: Any) -> market.Estimate:
        ideal = repeated.per_seed("ideal", metric, **options)
        return estimate(repeated.per_seed(name, metric, **options) - ideal)

    if "C1" in claims:
        tests = [
            Test(
                f"homogeneity, {name}", compare_to_ideal(name, "homogeneity"), above=MIN_DIFFERENCE
            )
            for name in LEARNING_STRATEGIES
        ]
        remarks = [f"homogeneity, random: {compare_to_ideal('random', 'homogeneity')}"]
        remarks += [
            f"with random pairs, {name}: {compare_to_ideal(name, 'jaccard')}"
            for name in LEARNING_STRATEGIES
        ]
        statement = "Repeated training makes consumers more alike than the ideal does"
        yield Claim("C1", statement, reading, tests, "\n".join(remarks))

    if "C2" in claims:
        single = studies["single"]
        tests = [
            Test(
                f"repeated less single, {name}",
                estimate(
                    repeated.per_seed(name, "homogeneity") - single.per_seed(name, "homogeneity")
                ),
                above=MIN_DIFFERENCE,
            )
            for name in LEARNING_STRATEGIES
        ]
        yield Claim("C2", "Single training does so less", reading, tests)

    steps = (WARMUP_STEPS["repeated"] + 1, STEPS)
    tests = [
        Test(f"utility, {name} less ideal", compare_to_ideal(name, "utility", steps=steps), below=0)
        for name in LEARNING_STRATEGIES
    ]
    yield Claim("C3", "That brings no gain in utility", reading, tests)
