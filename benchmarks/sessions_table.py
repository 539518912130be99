"""Print the tables in docs/results/sessions.md: the value of order, and how much a fit keeps."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np
import polars as pl

import market
from benchmarks.bandits_table import format_estimates
from benchmarks.measurement import print_header, print_row
from market.fitting.dataset import get_labels
from strategies import History, Markov
from strategies.base import Scores
from tests.degenerate_strategies import DEGENERATE_STRATEGIES

SEEDS = range(10)
SECONDARY_SEEDS = range(5)
METRICS = "Home page clicks", "Home page precision, %", "Revenue"
OTHER_MARKETS: dict[str, dict[str, Any]] = {
    "Without follow-ups": {"dynamics.intent.follow_up": 0},
    "Without intents": {"dynamics.intent.strength": 0},
    "Logit choice": {
        "consumers.choice": {"kind": "logit", "taste": 10.0, "conversion": 0.5},
        "site": {"slate": 10},
    },
    "500 items, strength 0.2, threshold 0.5": {
        "items.count": 500,
        "dynamics.intent.strength": 0.2,
        "consumers.choice.threshold": 0.5,
    },
}


class ShuffledMarkov(Markov):
    """`markov` on a history in which each consumer's purchases are in random order."""

    def score(self, history: History, consumers: np.ndarray, rng: np.random.Generator) -> Scores:
        items = history.items.copy()
        shuffled_order = np.lexsort((rng.random(len(history)), history.consumers))
        items[history.consumers.argsort()] = history.items[shuffled_order]
        shuffled = History.of(
            history.consumers,
            items,
            steps=history.steps,
            n_consumers=history.n_consumers,
            n_items=history.n_items,
        )
        return super().score(shuffled, consumers, rng)


def main() -> None:
    print_differences(["markov", ShuffledMarkov, "similar", "item-cf", "random", "oracle"], SEEDS)
    print_differences(DEGENERATE_STRATEGIES, SECONDARY_SEEDS)
    print_other_markets()
    print_fits()


def print_differences(strategies: Sequence[Any], seeds: range) -> None:
    baseline = measure_strategy("mf", {}, seeds)
    print_header("", *METRICS)
    print_row("`mf`", *format_estimates(baseline.tolist()))
    for strategy in strategies:
        name = f"`{strategy}`" if isinstance(strategy, str) else strategy.__name__
        differences = measure_strategy(strategy, {}, seeds) - baseline
        print_row(f"{name} minus `mf`", *format_estimates(differences.tolist()))


def print_other_markets() -> None:
    print_header("`markov` minus `mf`", *METRICS)
    for name, overrides in OTHER_MARKETS.items():
        markov, mf = (
            measure_strategy(spec, overrides, SECONDARY_SEEDS) for spec in ("markov", "mf")
        )
        print_row(name, *format_estimates((markov - mf).tolist()))


def print_fits() -> None:
    columns = "History", "Fitted", "Without links"
    errors = "Share error, fitted", "Share error, without links"
    print_header("Steps of history", *columns, *errors)
    print_row("60", *format_estimates([measure_fit(60, seed) for seed in SECONDARY_SEEDS]))


def measure_fit(steps: int, seed: int) -> list[float]:
    """Return the follow-up rates of a history and of its fit, and the fit's errors in item shares.

    A follow-up rate is the percentage of purchases in the kind that most often follows the kind of
    the consumer's previous purchase in the history. An error is a total variation distance, in
    percent, from the shares of the history.
    """
    simulation = market.Simulation("sessions", "none", seed, values={"steps": steps})
    history = simulation.run()
    kinds = simulation.world.preferences.item_kinds  # type: ignore[attr-defined]
    scenario: Any = market.fit(history)
    parameters = attrs.evolve(scenario.fitted.parameters, follow_ups=None)
    unlinked_taste = attrs.evolve(scenario.taste, loaded_parameters=parameters)
    variants = scenario, attrs.evolve(scenario, taste=unlinked_taste)
    logs = [history, *(market.run(variant, "none", values={"steps": 60}) for variant in variants)]

    transitions = np.zeros((len(logs), kinds.max() + 1, kinds.max() + 1))
    shares = []
    for log, counts in zip(logs, transitions, strict=True):
        items = get_labels(log, "item").cast(pl.Int64, strict=False)
        purchases = log.purchases.filter(pl.col("step") > 0)
        purchases = purchases.with_columns(item=items.gather(purchases["item"])).drop_nulls("item")
        pairs = purchases.select(previous=pl.col("item").shift().over("consumer"), item="item")
        np.add.at(counts, tuple(kinds[pairs.drop_nulls().to_numpy().T]), 1)
        shares.append(np.bincount(purchases["item"], minlength=len(kinds)) / len(purchases))
    successors = (transitions[0] * (1 - np.eye(len(transitions[0])))).argmax(axis=1)
    rates = [
        counts[np.arange(len(counts)), successors].sum() / counts.sum() for counts in transitions
    ]
    errors = [np.abs(run_shares - shares[0]).sum() / 2 for run_shares in shares[1:]]
    return [100 * value for value in rates + errors]


def measure_strategy(strategy: Any, overrides: dict[str, Any], seeds: range) -> np.ndarray:
    """Return a row of `METRICS` for each seed. Clicks and revenue are per step."""
    rows = []
    for seed in seeds:
        log = market.run("sessions", strategy, seed, values=overrides)
        home = log.impressions.filter(pl.col("placement") == "home")
        revenue = (log.purchases["price"] * log.purchases["quantity"]).sum()
        precision = np.mean(home["relevant"].to_numpy())
        rows.append(
            [home["clicked"].sum() / log.last_step, 100 * precision, revenue / log.last_step]
        )
    return np.array(rows, float)


if __name__ == "__main__":
    main()
