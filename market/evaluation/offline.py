"""Offline evaluation: train on the start of a history, and score slates against the remainder."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl

from market.config.loading import ScenarioLike, get_scenario_label, load_scenario
from market.config.overrides import reject_unused_overrides, split_overrides
from market.config.schema import Scenario, SlateSize
from market.evaluation.labels import split_labels
from market.fitting.dataset import build_history, has_repeats, read_dataset
from market.fitting.splitting import RankingScores, RankingTestSet, find_cutoff_step, split_by_time
from market.log.reader import Log, LogLike, read_log
from market.model import features
from market.model.fitted.dataset import InteractionDataset
from market.model.random_streams import Draws
from market.simulation.histories import HistoryReplay
from market.simulation.run_config import list_strategy_names, load_user_code
from market.simulation.serving import StrategyRunner
from strategies._utils.arrays import EMPTY
from strategies._utils.errors import InputError, prefix_errors
from strategies._utils.validation import validate_value
from strategies.bandits import LinUCB, Thompson
from strategies.base import validate_strategy
from strategies.basic import NoSlate
from strategies.history import AttributeArrays, History
from strategies.spec import Schedule, get_strategy_names

MAX_CONSUMERS = 10_000  # a larger test set is subsampled

_SCHEMA = {
    "strategy": pl.String,
    **dict.fromkeys(RankingScores._fields, pl.Float64),
    "consumers": pl.Int64,
    "reason": pl.String,
}


class TimeSplit(NamedTuple):
    """A training history, its test set, and the scenario's default parameters by strategy."""

    history: History
    test_set: RankingTestSet
    strategy_defaults: Mapping[str, Any]


def offline(
    source: LogLike | ScenarioLike,
    strategies: Iterable[Any],
    *,
    k: int = 10,
    values: Mapping[str, Any] | None = None,
) -> pl.DataFrame:
    """Score strategies by how well they predict the last fifth of a history's purchases.

    A hit is an item that the consumer purchased in the test period and, if there are ratings,
    rated at or above the median. A position that the strategy leaves empty is a miss.

    Args:
        source: A log, or a fitted scenario.
        strategies: Specs, classes or instances, or a dict of them by label.
        k: The number of positions on a slate.
        values: Overrides by dotted key, for strategy parameters and the keys of a scenario.

    Returns:
        A row for each `strategy`, with its mean `ndcg`, `recall` and `precision` at `k`, and the
        number of test `consumers`. If it cannot be scored, those are null and `reason` says why.

    Raises:
        InputError: If `source` has no usable history, or a strategy or an override is invalid.
    """
    k = validate_value("k", k, SlateSize)
    labels, strategies = split_labels(strategies)
    schedules = [load_user_code(Schedule.of(strategy)) for strategy in strategies]
    scenario_overrides, parameters = split_overrides(values or {}, get_strategy_names(schedules))
    split = _load_split(source, scenario_overrides)
    schedules_to_score = [schedule.with_parameters(parameters) for schedule in schedules]
    # The overrides are also defaults, through which they reach a strategy's components.
    defaults = dict(split.strategy_defaults)
    defaults |= {name: {**defaults.get(name, {}), **parameters[name]} for name in parameters}
    reject_unused_overrides(values or {}, list_strategy_names(schedules_to_score, defaults))
    # Construct every strategy first, so that an invalid parameter fails before any scoring.
    runners_by_schedule = [
        [StrategyRunner(stage, defaults) for stage in schedule.stages]
        for schedule in schedules_to_score
    ]

    rows = []
    for label, schedule, runners in zip(labels, schedules, runners_by_schedule, strict=True):
        reason = _get_skip_reason(runners, split)
        scores = {} if reason else _compute_scores(runners[0], split, k)
        rows.append({"strategy": label or str(schedule), "reason": reason} | scores)
    return pl.DataFrame(rows, _SCHEMA)


def _get_skip_reason(runners: list[StrategyRunner], split: TimeSplit) -> str | None:
    """Return why the schedule with these stages cannot be scored, or None if it can."""
    runner, *switches = runners
    if switches:
        return "a schedule switches between steps, and offline evaluation has one step"
    if runner.oracle:
        return "a real history has no true tastes"
    if type(runner.strategy) is NoSlate:
        return "it shows nothing"
    try:
        validate_strategy(runner.strategy, split.history, runner.stage.parameters)
    except InputError as error:
        return str(error)
    ranker = getattr(runner.strategy, "ranker", runner.strategy)
    if isinstance(ranker, Thompson | LinUCB) and not len(split.history.impressions):
        return "it learns from impressions, and the history has none"
    if not len(split.test_set.consumers):
        return "no consumer of the training period has a hit among its items in the test period"
    return None


def _compute_scores(runner: StrategyRunner, split: TimeSplit, k: int) -> dict[str, Any]:
    history, test_set, _ = split
    impression_counts = np.zeros(history.n_items, np.int64)
    slates = runner.serve(
        history, history.step, test_set.consumers, k, impression_counts, Draws("offline")
    )
    items = np.where(slates.fallback, EMPTY, slates.items)
    if (items == EMPTY).all():
        return {"reason": "it recommends nothing to any test consumer"}
    scores = test_set.score(items)
    means = {name: values.mean() for name, values in scores._asdict().items()}
    return means | {"consumers": len(test_set.consumers)}


def _load_split(source: LogLike | ScenarioLike, overrides: dict[str, Any]) -> TimeSplit:
    if isinstance(source, Log) or not (isinstance(source, Scenario) or Path(source).is_file()):
        if overrides:
            raise InputError(f"{next(iter(overrides))} is a scenario's key, but source is a log")
        log = read_log(source)
        with prefix_errors(log.manifest.name if log is source else source):
            if log.manifest.kind == "run":
                return _split_run_log(log)
            return _split_dataset(read_dataset(log), scenario=None)
    scenario = load_scenario(source, overrides)
    if not scenario.fitted:
        raise InputError(
            f"{get_scenario_label(scenario)} is not a fitted market, so it has no real history"
        )
    return _split_dataset(scenario.fitted.parameters.dataset, scenario)


def _split_dataset(dataset: InteractionDataset, scenario: Scenario | None) -> TimeSplit:
    """Split a real history. The training history is what a market fitted to it would start with."""
    split = split_by_time(dataset)
    train = split.train
    repeats = scenario.consumers.repeats if scenario else has_repeats(dataset)
    attributes = _build_attributes(train, dataset, scenario)
    metadata_features = features.build_metadata_features(
        attributes.get("category"), train.titles, train.price
    )
    noise = scenario.items.feature_noise if scenario else None
    history = build_history(
        train,
        repeats,
        steps=train.steps - train.last_step,
        attributes=attributes,
        item_features=features.add_feature_noise(
            "item", metadata_features, train.n_items, noise, Draws("offline")
        ),
        item_labels=train.item_labels,
        consumer_labels=train.consumer_labels,
        category_labels=[*dict.fromkeys(dataset.categories)] if "category" in attributes else None,
    )
    test_set = RankingTestSet.from_split(train, split.warm_test, repeats, MAX_CONSUMERS)
    return TimeSplit(history, test_set, scenario.strategies if scenario else {})


def _build_attributes(
    train: InteractionDataset, dataset: InteractionDataset, scenario: Scenario | None
) -> AttributeArrays:
    """Build the attributes of `train`'s items, numbered as in a market fitted to `dataset`."""
    attributes = AttributeArrays(price=train.price, margin=train.margin)
    if scenario and train.price is not None and train.margin is None:
        attributes["margin"] = train.price * scenario.items.margin
    if any(dataset.categories) and (scenario is None or scenario.items.public_categories):
        indices = {label: index for index, label in enumerate(dict.fromkeys(dataset.categories))}
        attributes["category"] = np.array([indices[label] for label in train.categories])
    if dataset.sellers and train.sellers:
        labels = sorted(set(filter(None, dataset.sellers)))
        indices = {label: index for index, label in enumerate(labels)}
        attributes["seller"] = np.array([indices.get(label, EMPTY) for label in train.sellers])
    if scenario and scenario.items.stock is not None:
        attributes["stock"] = np.full(train.n_items, scenario.items.stock, float)
    return attributes


def _split_run_log(log: Log) -> TimeSplit:
    """Split a run's purchases. Only consumers and items with a training purchase are tested."""
    purchases = log.purchases
    if (step_count := purchases["step"].n_unique()) < 2:
        raise InputError(f"a time split needs purchases in at least 2 steps, got {step_count}")
    consumers, items, steps = (
        purchases[name].cast(pl.Int64).to_numpy() for name in ("consumer", "item", "step")
    )
    item_labels = log.items["label"].to_list()
    # The dataset is only split and scored, so its item metadata are placeholders.
    dataset = InteractionDataset(
        consumers=consumers,
        items=items,
        steps=steps,
        ratings=purchases["rating"].to_numpy() if log.manifest.feedback == "ratings" else None,
        quantities=None,
        paid=None,
        step=None,
        start=None,
        last_step_fraction=1.0,
        consumer_labels=log.consumers["label"].to_list(),
        item_labels=item_labels,
        titles=item_labels,
        categories=item_labels,
        price=None,
        margin=None,
    )
    cutoff = find_cutoff_step(dataset)
    train = dataset.select_rows(steps <= cutoff)
    is_warm = np.isin(consumers, train.consumers) & np.isin(items, train.items)
    warm_test = dataset.select_rows(is_warm & (steps > cutoff))
    # No step follows this one, so a strategy has nothing to gain by exploring.
    history = attrs.evolve(HistoryReplay(log).advance_to(cutoff + 1), last_step=None)
    repeats = history.eligibility.repeats
    test_set = RankingTestSet.from_split(train, warm_test, repeats, MAX_CONSUMERS)
    return TimeSplit(history, test_set, log.manifest.scenario["strategies"])
