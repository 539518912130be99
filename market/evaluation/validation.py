"""`validate_market`: a fitted market's predictions beside a real randomized experiment."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
import polars as pl

from market.config.loading import ScenarioLike, get_scenario_label, load_scenario
from market.config.schema import Scenario, SlateSize
from market.evaluation.agreement import Gains, estimate_gains, measure_agreement
from market.evaluation.labels import split_labels
from market.evaluation.offline import offline
from market.fitting.exposures import Exposures, Outcome, read_exposures
from market.formatting import format_count, format_number
from market.log.reader import LogLike, read_log
from market.model.choice.logit import LogitChoice
from market.model.fitted.parameters import get_rating_range
from market.model.random_streams import Draws
from market.simulation.fallback import MAX_FALLBACK_SHARE
from market.simulation.run_config import create_runners
from market.simulation.simulation import Simulation, get_state
from market.statistics import get_t_critical_value
from strategies._utils.arrays import Bools, Floats, split_batches
from strategies._utils.errors import InputError, prefix_errors
from strategies._utils.validation import validate_value
from strategies.spec import Schedule

MIN_MATCHES = 20  # the effective number of exposures on a strategy's slates, for an interval
MAX_LEAKED_SHARE = 0.02  # of the responses, whose purchases may be in the history
MARKET = "market"
OFFLINE = "offline nDCG"

_GAINS_SCHEMA = {
    "strategy": pl.String,
    **dict.fromkeys(["observed", "low", "high", "predicted", "ndcg"], pl.Float64),
    "exposures": pl.Int64,
    "reason": pl.String,
}
_AGREEMENT_SCHEMA = {
    "predictor": pl.String,
    "tau": pl.Float64,
    "correct_share": pl.Float64,
    "winner": pl.String,
    "winner_share": pl.Float64,
    "error": pl.Float64,
}


@attrs.frozen(eq=False, kw_only=True)
class Validation:
    """The agreement of a fitted market, and of offline scores, with an experiment.

    A gain is the mean outcome of a strategy's top `k` items, minus that of random items.

    Attributes:
        name: The name of the market.
        outcome: What the experiment measured: "rating", "click" or "purchase".
        k: The number of items that each strategy chose for each consumer.
        gains: A row for each `strategy`: its `observed` gain with the 95% interval `low` to `high`,
            the gain `predicted` by the market, its offline `ndcg`, and the number of `exposures` on
            its slates. If its gain cannot be measured, `reason` says why.
        agreement: A row for each `predictor`: Kendall's `tau`, the `correct_share` of the separated
            pairs, its `winner` and that strategy's `winner_share` of the best observed gain.
            `error` is the mean relative error of the gains that are clearly above 0, if the market
            predicts this outcome itself. Both rows cover the strategies that have both scores.
        separated_pairs: The number of pairs of those strategies that differ by two standard errors.
        exposure_count: The number of exposures used.
        unused_count: The number of others, such as those of unknown or already owned items.
        is_in_sample: Whether the market was fitted to this experiment.
    """

    name: str
    outcome: Outcome
    k: int
    gains: pl.DataFrame
    agreement: pl.DataFrame
    separated_pairs: int
    exposure_count: int
    unused_count: int
    is_in_sample: bool


def validate_market(
    scenario: ScenarioLike, log: LogLike, strategies: Iterable[Any], *, k: int | None = None
) -> Validation:
    """Measure whether a fitted market orders strategies as a real experiment does.

    Each strategy trains on the market's history and chooses `k` items for each consumer. The
    exposures that fall on those items give its gain, from the real outcomes and again from the
    outcomes that the market expects.

    Args:
        scenario: A fitted market.
        log: Randomized ratings, or impressions that are randomized or have propensities.
        strategies: Specs, classes or instances, or a dict of them by label.
        k: By default, the market's slate size.

    Raises:
        InputError: If the market is not fitted, the log is no experiment on its consumers and
            items, or a strategy is invalid.
    """
    scenario = load_scenario(scenario)
    if not scenario.fitted:
        raise InputError(
            f"{get_scenario_label(scenario)} is not a fitted market; create one with recmarket fit"
        )
    k = validate_value("k", scenario.site.slate if k is None else k, SlateSize)
    labels, strategies = split_labels(strategies)
    schedules = list(map(Schedule.of, strategies))
    if not schedules:
        raise InputError("strategies must name at least one strategy")
    parameters = scenario.fitted.parameters
    experiment = read_log(log)
    with prefix_errors(experiment.manifest.name if experiment is log else log):
        exposures = read_exposures(experiment, parameters.dataset)
        rows = _select_experiment_rows(exposures, scenario)

    # With every real consumer and no new item, the run has the history's ids.
    overrides = {"consumers.count": parameters.dataset.n_consumers, "taste.launches": 0}
    simulation = Simulation(scenario, "none", values=overrides)
    predictions, is_same_outcome = _predict_outcomes(simulation, rows, exposures.outcome)
    offline_scores = offline(scenario, schedules, k=k)["ndcg"].to_numpy()
    results = [_match_slates(simulation, schedule, rows, k) for schedule in schedules]
    matches = np.array([is_match for is_match, _ in results])
    reasons = [reason for _, reason in results]
    is_measured = np.array([reason is None for reason in reasons])

    weights = 1 / rows["propensity"].to_numpy()
    consumers = rows["consumer"].to_numpy()
    observed, predicted = (
        estimate_gains(outcomes, weights, consumers, matches[is_measured])
        for outcomes in (rows["outcome"].to_numpy(), predictions)
    )
    half_widths = observed.errors * get_t_critical_value(max(1, rows["consumer"].n_unique() - 1))
    estimates = np.full((4, len(schedules)), np.nan)
    bounds = observed.values - half_widths, observed.values + half_widths
    estimates[:, is_measured] = observed.values, *bounds, predicted.values
    names = [label or str(schedule) for label, schedule in zip(labels, schedules, strict=True)]
    columns = [names, *estimates, offline_scores, matches.sum(axis=1), reasons]
    gains = pl.DataFrame(columns, _GAINS_SCHEMA, orient="col").fill_nan(None)

    is_compared = is_measured & ~np.isnan(offline_scores)
    compared_gains = observed.select(is_compared[is_measured])
    digests = parameters.check.get("exposures", {}).get("digests", [])
    return Validation(
        name=scenario.name,
        outcome=exposures.outcome,
        k=k,
        gains=gains,
        agreement=_tabulate_agreement(gains.filter(is_compared), compared_gains, is_same_outcome),
        separated_pairs=len(compared_gains.find_separated_pairs()[0]),
        exposure_count=len(rows),
        unused_count=len(exposures.rows) - len(rows),
        is_in_sample=exposures.compute_digest() in digests,
    )


def _select_experiment_rows(exposures: Exposures, scenario: Scenario) -> pl.DataFrame:
    """Return the exposures that a strategy could have made, and whose outcome it has not seen."""
    assert scenario.fitted
    dataset = scenario.fitted.parameters.dataset
    if exposures.outcome == "rating" and dataset.ratings is None:
        raise InputError("it holds ratings, but the market has none; import its clicks instead")
    rows = exposures.known_rows
    if missing_count := rows["propensity"].null_count():
        raise InputError(
            f"{format_number(missing_count, 0)} of its {format_count(len(rows), 'exposure')} have "
            "no propensity; if their items were assigned at random, import them with --randomized"
        )
    if (rows["propensity"] == 1).all() and not exposures.is_randomized:
        raise InputError("every propensity is 1, so it is no experiment; let the site explore")
    pair_keys = rows["consumer"].to_numpy() * dataset.n_items + rows["item"].to_numpy()
    rows = rows.with_columns(in_history=np.isin(pair_keys, dataset.pair_keys))
    leaks = rows.filter("bought", "in_history", exposures.is_timed)
    response_count = len(rows.filter(outcome=1))
    if exposures.outcome != "rating" and len(leaks) > MAX_LEAKED_SHARE * response_count:
        rows = rows.filter(pl.col("step") > leaks["step"].max())
    if not scenario.consumers.repeats:
        rows = rows.filter(~pl.col("in_history"))
    if rows.is_empty():
        raise InputError(
            "its outcomes are part of the market's history, on which the strategies train; "
            "fit the market to a history that ends before the experiment"
        )
    return rows


def _predict_outcomes(
    simulation: Simulation, rows: pl.DataFrame, outcome: Outcome
) -> tuple[Floats, bool]:
    """Return the market's expected outcome of each row, and whether it models that very outcome."""
    scenario = simulation.scenario
    assert scenario.fitted
    world = simulation.world
    consumers, items, ranks = rows.select("consumer", "item", "rank").to_numpy().T
    utility = world.preferences.utility(consumers, items)
    if outcome == "rating":
        levels = scenario.fitted.parameters.rating_levels
        return levels[0] + get_rating_range(levels) * utility.clip(0, 1), True
    choice = scenario.consumers.choice
    if not isinstance(choice, LogitChoice) or choice.forced:
        raise InputError("consumers.choice must be the unforced logit choice that fit wrote")
    no_best_utility = np.full(len(rows), np.nan)  # fitted preferences do not read it
    interest = world.preferences.interest(consumers, items, utility, no_best_utility)
    probability, conversion = choice.response.compute_probabilities(
        world, consumers, items, interest, ranks
    )
    if outcome == "click":
        return probability, choice.records_clicks
    return probability * conversion, True


def _match_slates(
    simulation: Simulation, schedule: Schedule, rows: pl.DataFrame, k: int
) -> tuple[Bools, str | None]:
    """Return whether each row's item is on its consumer's slate, and any reason to ignore that."""
    if len(schedule.stages) > 1:
        return np.zeros(len(rows), bool), "a schedule switches between steps, and here is only one"
    history = simulation.history
    (runner,) = create_runners(simulation.scenario, schedule)
    runner.attach(get_state(simulation).choices, history)
    consumers, row_indices = np.unique(rows["consumer"], return_inverse=True)
    impression_counts = np.zeros(history.n_items, np.int64)
    slates = runner.serve(history, 1, consumers, k, impression_counts, Draws("validation"))
    items = rows["item"].to_numpy()
    is_match = np.concatenate(
        [
            (slates.items[row_indices[batch]] == items[batch, None]).any(axis=1)
            for batch in split_batches(len(items), k)
        ]
    )
    position_count = np.minimum(k, history.eligibility.count(consumers)).sum()
    empty_share = 1 - np.count_nonzero(~slates.fallback) / max(1, position_count)
    if empty_share > MAX_FALLBACK_SHARE:
        return is_match, f"it leaves {empty_share:.0%} of the positions empty"
    weights = 1 / rows["propensity"].to_numpy()[is_match]
    effective_count = weights.sum() ** 2 / (weights @ weights + 1e-300)
    if effective_count < MIN_MATCHES:
        return is_match, f"its slates hold {effective_count:.0f} effective exposures; raise k"
    return is_match, None


def _tabulate_agreement(rows: pl.DataFrame, gains: Gains, is_same_outcome: bool) -> pl.DataFrame:
    """Build `Validation.agreement` from the rows of `Validation.gains` that have every figure."""
    if len(rows) < 2:
        return pl.DataFrame(schema=_AGREEMENT_SCHEMA)
    records = []
    for predictor, column in (MARKET, "predicted"), (OFFLINE, "ndcg"):
        agreement = measure_agreement(gains, rows[column].to_numpy())
        winner = rows["strategy"][agreement.winner_index]
        error = None
        if predictor == MARKET and is_same_outcome:
            relative_errors = (pl.col("predicted") / pl.col("observed") - 1).abs()
            error = rows.select(relative_errors.filter(pl.col("low") > 0).mean()).item()
        records.append(
            {"predictor": predictor, "winner": winner, "error": error} | agreement._asdict()
        )
    return pl.from_dicts(records, _AGREEMENT_SCHEMA)
