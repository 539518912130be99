"""The statistics of the fit check: backtests at several cutoffs, and tests of the taste models."""

from collections.abc import Callable, Iterator
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple, get_args

import attrs
import numpy as np
import polars as pl

from market.fitting.backtest import Backtest, Total, run_backtest
from market.fitting.calibration import FitResult
from market.fitting.check import SCHEMAS, TOTALS_BY_METRIC
from market.fitting.dataset import build_history
from market.fitting.elasticity import PriceEstimate, fit_price_sensitivity, fit_substitution
from market.fitting.level import Level, StepTotals, has_revenue
from market.fitting.preferences import Biases, normalize_ratings
from market.fitting.smoothing import has_full_year
from market.fitting.splitting import TEST_FRACTION, RankingTestSet, find_cutoff_step, split_by_mask
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.parameters import ModelName, get_rating_range
from market.statistics import estimate
from strategies._utils.arrays import Floats, Ints
from strategies.base import Scorer
from strategies.eligibility import Eligibility
from strategies.history import History

HELD_OUT_FRACTIONS = 0.5, 0.35, TEST_FRACTION  # of the purchases, after each backtest's cutoff
MAX_PURCHASES = 1_500_000  # a longer history is checked on a sample of its consumers
MIN_CASES = 100  # consumers in all backtests, below which a measure about them is not judged
MIN_WARM_PURCHASES = 200  # in the last backtest, below which the fit is unproven

NDCG_CUTOFF = 10
MIN_IMPROVEMENT = 0.01  # relative to the baseline's squared error or nDCG
MAX_RANKED_CELLS = 20_000_000  # consumers times items
MIN_RANKED_CONSUMERS = 300


class Grade(StrEnum):
    """The overall result. docs/guides/fitting.md defines the values."""

    GOOD = auto()
    FAIR = auto()
    POOR = auto()
    UNPROVEN = auto()


class TasteOutcome(Enum):
    """How a taste model predicted the test set, relative to the baseline."""

    BETTER = auto()
    BETTER_ONLY_WITH_REPEATS = auto()
    NOT_BETTER = auto()
    UNTESTED = auto()


class Miss(NamedTuple):
    """A measure whose mean absolute error exceeds its tolerance. `kind` is level or shape."""

    measure: str
    kind: str
    error: float
    tolerance: float


class ForecastError(NamedTuple):
    """The mean absolute errors in the forecast of a total, relative to its real value."""

    total: str
    error: float
    naive_error: float


class ForecastTotal(NamedTuple):
    """A row of `FitCheck.forecast`. `last_year` is None for under a year of history."""

    total: str
    steps: int
    forecast: float
    period_before: float
    last_year: float | None


@attrs.frozen(kw_only=True)
class Findings:
    """The conclusions of the check, which `format_verdict` turns into text.

    Attributes:
        grade: The overall result.
        n_judged: The number of measures that had enough cases to be judged.
        misses: Those that are outside their tolerance.
        n_warm_purchases: The purchases of known consumers and items in the last backtest.
        forecast_error: That of revenue, or else of purchases. None if the real total is 0.
        forecast: That total in a default run.
        is_seasonal: Whether the forecast follows last year, and not the recent level.
        stated_growth: The growth that the user stated in place of the chosen forecast.
        untested_error: The estimated error of a seasonal forecast that some backtest did not use.
        taste_outcomes: The result of each taste model.
        rated: Whether the history has ratings, which determines the baseline.
        is_under_a_year: Whether the history has dates but is too short to show seasons.
        price_sensitivity: The estimate, or None if there are no prices.
        substitution: Likewise.
        step: The step length, or None if the steps are synthetic.
        n_steps: The length of the history.
        cutoffs: The last train step of each backtest.
        sampled_fraction: The fraction of the consumers that the last backtest covers.
    """

    grade: Grade
    n_judged: int
    misses: list[Miss]
    n_warm_purchases: int
    forecast_error: ForecastError | None
    forecast: ForecastTotal
    is_seasonal: bool
    stated_growth: float | None
    untested_error: float | None
    taste_outcomes: dict[ModelName, TasteOutcome]
    rated: bool
    is_under_a_year: bool
    price_sensitivity: PriceEstimate | None
    substitution: PriceEstimate | None
    step: str | None
    n_steps: int
    cutoffs: list[int]
    sampled_fraction: float


class Diagnostics(NamedTuple):
    """The findings, and the tables of a `FitCheck` by name."""

    findings: Findings
    tables: dict[str, pl.DataFrame]


def compute_diagnostics(
    dataset: InteractionDataset,
    level: Level,
    n_steps: int,
    map_function: Callable[..., Iterator[Backtest]] = map,
) -> Diagnostics:
    """Run the backtests of `dataset`.

    Args:
        dataset: The history.
        level: The forecast of the final fit, which the backtests do not use.
        n_steps: The length of a default run.
        map_function: Like `map`. It may run the backtests concurrently.
    """
    sample = _sample_consumers(dataset)
    # In a short history, several fractions can have the same cutoff.
    fractions = {find_cutoff_step(sample, fraction): fraction for fraction in HELD_OUT_FRACTIONS}
    results = map_function(
        lambda fraction: run_backtest(sample, fraction, with_neighbors=fraction == TEST_FRACTION),
        reversed(fractions.values()),  # the slowest starts first, so that threads finish together
    )
    backtests = list(results)[::-1]
    last = backtests[-1]
    warm_test = last.split.warm_test
    tests: dict[ModelName, list[_PredictionTest]] = {
        name: list(_test_taste_model(last.fit_result, name, warm_test))
        for name in get_args(ModelName)
    }

    is_untested = level.is_seasonal and not all(test.level.is_seasonal for test in backtests)
    untested_error = level.error if is_untested else None
    scale = len(dataset) / len(sample)
    rows: dict[str, list[Any]] = {
        "backtests": list(_get_measure_rows(backtests, scale)),
        "prediction": [test for model_tests in tests.values() for test in model_tests],
        "distributions": [*_get_series_rows(last, scale), *last.comparison.compute_distributions()],
        "errors": list(_compute_forecast_errors(backtests, untested_error)),
        "forecast": list(_get_forecast_rows(dataset, level, n_steps)),
    }
    tables = {name: pl.DataFrame(rows[name], SCHEMAS[name], orient="row") for name in rows}
    tables["measures"] = measures = _summarize_measures(tables["backtests"])

    n_judged = measures["within"].count()
    misses = [Miss(*row) for row in measures.filter(~pl.col("within")).select(Miss._fields).rows()]
    n_sampled = last.comparison.sampled_fraction * last.split.test.n_consumers
    taste_outcomes = {name: _classify_tests(model_tests) for name, model_tests in tests.items()}
    sensitivity = None if dataset.price is None else fit_price_sensitivity(dataset)
    findings = Findings(
        grade=_choose_grade(misses, n_judged, len(warm_test), taste_outcomes["factors"]),
        n_judged=n_judged,
        misses=misses,
        n_warm_purchases=len(warm_test),
        forecast_error=_get_main_forecast_error(measures),
        forecast=rows["forecast"][-1],
        is_seasonal=level.is_seasonal,
        stated_growth=level.growth,
        untested_error=untested_error,
        taste_outcomes=taste_outcomes,
        rated=dataset.ratings is not None,
        is_under_a_year=dataset.start is not None and not has_full_year(dataset),
        price_sensitivity=sensitivity,
        substitution=sensitivity and fit_substitution(dataset, sensitivity),
        step=dataset.step,
        n_steps=dataset.last_step,
        cutoffs=[backtest.cutoff for backtest in backtests],
        sampled_fraction=n_sampled / dataset.n_consumers,
    )
    return Diagnostics(findings, tables)


def _sample_consumers(dataset: InteractionDataset) -> InteractionDataset:
    """Return the purchases of a random subset of the consumers, about `MAX_PURCHASES` at most."""
    if len(dataset) <= MAX_PURCHASES:
        return dataset
    keys = np.random.default_rng(0).random(dataset.n_consumers)[dataset.consumers]
    return split_by_mask(dataset, keys > np.quantile(keys, MAX_PURCHASES / len(dataset))).train


def _get_measure_rows(backtests: list[Backtest], scale: float) -> Iterator[tuple[object, ...]]:
    """Yield the rows of `FitCheck.backtests`. `scale` converts a sample's rates to the whole."""
    groups = [("level", test, test.compute_level_measures()) for test in backtests]
    groups += [("shape", test, test.comparison.compute_measures()) for test in backtests]
    for kind, backtest, measures in groups:
        for name, *values, n_cases in measures:
            factor = scale if "per step" in name else 1
            scaled = [None if value is None else value * factor for value in values]
            yield name, *scaled, n_cases, kind, backtest.cutoff, backtest.comparison.n_steps


def _get_series_rows(backtest: Backtest, scale: float) -> Iterator[tuple[str, float, str, float]]:
    """Yield the rows of `FitCheck.distributions` for revenue by step, or else purchases."""
    name, total = list(backtest.totals.items())[-1]
    for source, values in ("real", total.real), ("simulated", total.forecast):
        for step, value in enumerate((values * scale).tolist(), 1):
            yield f"{name} by step", step, source, value


def _summarize_measures(rows: pl.DataFrame) -> pl.DataFrame:
    """Average over the backtests. Errors are absolute, so that opposite ones do not cancel."""
    real = pl.col("real")
    cases = pl.col("cases")
    means = rows.group_by("kind", "measure", maintain_order=True).agg(
        pl.col("real", "simulated", "tolerance", "naive").mean(),
        error=(pl.col("simulated") - real).abs().mean(),
        naive_error=(pl.col("naive") - real).abs().mean(),
        is_judged=cases.is_null().all() | (cases.sum() >= MIN_CASES),
    )
    within = pl.when("is_judged").then(pl.col("error") <= pl.col("tolerance"))
    return means.with_columns(within=within).select(*SCHEMAS["measures"])


def _get_forecast_rows(
    dataset: InteractionDataset, level: Level, n_steps: int
) -> Iterator[ForecastTotal]:
    totals = StepTotals.from_dataset(dataset)
    forecast = level.predict(dataset, n_steps).sum(axis=1).tolist()
    period_before = totals.sum_previous_period(n_steps).tolist()
    last_year = totals.sum_last_year(dataset, n_steps)
    for index, name in enumerate(["visits", "revenue" if has_revenue(dataset) else "purchases"]):
        year_total = None if last_year is None else float(last_year[index])
        yield ForecastTotal(name, n_steps, forecast[index], period_before[index], year_total)


def _compute_forecast_errors(
    backtests: list[Backtest], untested_error: float | None
) -> Iterator[tuple[str, int, float, int]]:
    """Yield the rows of `FitCheck.errors`: each total's relative RMSE by window length.

    The backtests of another method show only how much more a short window varies than the longest.
    The error in the longest is then `untested_error`.
    """
    max_length = max(backtest.comparison.n_steps for backtest in backtests)
    lengths = np.unique(np.geomspace(1, max_length, 8).round().astype(int)).tolist()
    for name in dict.fromkeys(TOTALS_BY_METRIC.values()):
        totals = [backtest.totals[name] for backtest in backtests if name in backtest.totals]
        if not totals:
            continue
        variances = np.mean(
            [[_compute_squared_error(total, length) for length in lengths] for total in totals], 0
        )
        if untested_error is not None:
            variances = (variances - variances[-1]).clip(0) + untested_error**2
        for length, error in zip(lengths, np.sqrt(variances).tolist(), strict=True):
            yield name, length, error, len(totals)


def _compute_squared_error(total: Total, length: int) -> float:
    """Return the mean squared relative error over all windows of `length` steps."""
    window = np.ones(min(length, len(total.real)))
    errors = np.convolve(total.real - total.forecast, window / len(window), "valid")
    return float(np.mean(errors**2) / (total.forecast.mean() ** 2 + 1e-12))


def _choose_grade(
    misses: list[Miss], n_judged: int, n_warm_purchases: int, taste_outcome: TasteOutcome
) -> Grade:
    if n_warm_purchases < MIN_WARM_PURCHASES:
        return Grade.UNPROVEN
    if len(misses) > n_judged / 3 or any(miss.measure == "purchases per step" for miss in misses):
        return Grade.POOR
    beats_baseline = taste_outcome in (TasteOutcome.BETTER, TasteOutcome.BETTER_ONLY_WITH_REPEATS)
    return Grade.GOOD if beats_baseline and not misses else Grade.FAIR


def _get_main_forecast_error(measures: pl.DataFrame) -> ForecastError | None:
    row = measures.filter(kind="level").row(-1, named=True)  # revenue, or else purchases
    if not row["real"]:
        return None
    total = row["measure"].removesuffix(" per step")
    return ForecastError(total, row["error"] / row["real"], row["naive_error"] / row["real"])


class _PredictionTest(NamedTuple):
    """A row of `FitCheck.prediction`."""

    measure: str
    model: float
    baseline: float
    better: bool


def _classify_tests(tests: list[_PredictionTest]) -> TasteOutcome:
    """Classify a model by its first test. A second test is one that includes repeats."""
    if not tests:
        return TasteOutcome.UNTESTED
    if tests[0].better:
        return TasteOutcome.BETTER
    return TasteOutcome.BETTER_ONLY_WITH_REPEATS if tests[-1].better else TasteOutcome.NOT_BETTER


def _test_taste_model(
    fit_result: FitResult, name: ModelName, warm_test: InteractionDataset
) -> Iterator[_PredictionTest]:
    """Compare the model `name` with a baseline that has no personal term."""
    if warm_test.ratings is None:
        yield from _test_ranking(fit_result, name, warm_test)
    elif len(warm_test):
        yield _test_ratings(fit_result, name, warm_test)


def _test_ratings(
    fit_result: FitResult, name: ModelName, test: InteractionDataset
) -> _PredictionTest:
    parameters = fit_result.parameters
    levels = parameters.rating_levels
    real = normalize_ratings(test, levels).ratings

    def compute_squared_errors(predicted: Floats) -> Any:
        return (get_rating_range(levels) * (predicted.clip(0, 1) - real)) ** 2

    affinity = parameters.get_model(name).affinity
    biases = Biases.from_dataset(normalize_ratings(parameters.dataset, levels))
    model_errors = compute_squared_errors(affinity.predict(test.consumers, test.items))
    baseline_errors = compute_squared_errors(biases.predict(test))
    gains = np.bincount(test.consumers, baseline_errors - model_errors)[np.unique(test.consumers)]
    return _PredictionTest(
        measure=f"rating error (RMSE), {name}",
        model=float(np.sqrt(model_errors.mean())),
        baseline=float(np.sqrt(baseline_errors.mean())),
        better=_is_improvement(gains, baseline_errors.sum()),
    )


def _test_ranking(
    fit_result: FitResult, name: ModelName, warm_test: InteractionDataset
) -> Iterator[_PredictionTest]:
    """Test on first purchases, since repeats are easy to predict, and then on all purchases."""
    train = fit_result.parameters.dataset
    rng = np.random.default_rng(0)
    histories = {"first purchases": build_history(train)}
    if fit_result.repeats:
        histories["all purchases"] = build_history(train, repeats=True)
    scorers = (
        _LogitScorer(fit_result, name, histories["first purchases"].eligibility),
        _ShareScorer(fit_result.shares),
    )
    max_consumers = max(MIN_RANKED_CONSUMERS, MAX_RANKED_CELLS // train.n_items)
    for label, history in histories.items():
        repeats = history.eligibility.repeats
        test = RankingTestSet.from_split(train, warm_test, repeats, max_consumers)
        if len(test.consumers):
            model_ndcg, baseline_ndcg = (
                test.score(scorer.recommend(history, test.consumers, NDCG_CUTOFF, rng)).ndcg
                for scorer in scorers
            )
            yield _PredictionTest(
                measure=f"nDCG@{NDCG_CUTOFF} of {label}, {name}",
                model=float(model_ndcg.mean()),
                baseline=float(baseline_ndcg.mean()),
                better=_is_improvement(model_ndcg - baseline_ndcg, baseline_ndcg.sum()),
            )


def _is_improvement(gains: Any, baseline_total: float) -> bool:
    """Return whether the consumers' gains are large enough and significant in a paired t-test."""
    return bool(gains.sum() > MIN_IMPROVEMENT * baseline_total and estimate(gains).low > 0)


class _LogitScorer(Scorer):
    """The log odds with which a simulated consumer chooses each item."""

    def __init__(self, fit_result: FitResult, name: ModelName, unpurchased: Eligibility) -> None:
        self._taste_weight = fit_result.taste_weight
        self._model = fit_result.parameters.get_model(name)
        self._unpurchased = unpurchased

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Floats:
        model = self._model
        items = np.arange(history.n_items)
        utility = model.affinity.compute_utility(consumers[:, None], items[None, :], rated=False)
        repeat_effect = np.where(self._unpurchased.mask(consumers), 0, model.prior_repeat_effect)
        return self._taste_weight * utility + (model.appeal + repeat_effect)


class _ShareScorer(Scorer):
    """The model's own forecast of shares, which only its personal term can improve on."""

    def __init__(self, shares: Floats) -> None:
        self._shares = shares

    def score(self, history: History, consumers: Ints, rng: np.random.Generator) -> Floats:
        return self._shares
