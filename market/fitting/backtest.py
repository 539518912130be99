"""One backtest: fit the history up to a cutoff, simulate the next period, and compare the two.

The runs get the real number of visits in each step, so that the shape of demand is measured
independently of its level. The level is measured on the forecast to which the fit is scaled, and
whose method is chosen without the test period.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl

from market.fitting.activity import predict_returns, predict_sales_per_visit
from market.fitting.basket_scores import HIT_STRATEGIES, BasketScorer
from market.fitting.calibration import FitResult, calibrate_market
from market.fitting.dataset import get_visits
from market.fitting.level import Level, fit_level, has_revenue
from market.fitting.scenario_file import build_unsaved_scenario
from market.fitting.splitting import TEST_FRACTION, TrainTestSplit, find_cutoff_step, split_by_mask
from market.measures.formulas import compute_gini
from market.model.fitted.dataset import InteractionDataset
from market.model.fitted.parameters import Forecast
from market.simulation.simulation import run
from strategies._utils.arrays import Floats, Ints

MAX_TEST_STEPS = 400
MIN_LAST_STEP_FRACTION = 0.9  # a less complete last step is not compared with a forecast
MAX_RUNS = 2
MAX_RUNS_WITH_PRICES = 3  # revenue varies more between runs
# All runs together have at most this many visits times items. A larger market is sampled.
MAX_CELLS = 150_000_000
MIN_VISITS = 2000

# Tolerances relative to the real value.
RATE_TOLERANCE = 0.15
REVENUE_TOLERANCE = 0.1
SPREAD_TOLERANCE = 0.2
BASKET_TOLERANCE = 0.2
# Absolute tolerances.
GINI_TOLERANCE = 0.05
RATING_SHARE_TOLERANCE = 0.03
SHARE_TOLERANCE = 0.05

MAX_RATING_BINS = 21  # a finer scale is compared in ten bins
DECILES = np.linspace(0, 1, 11)


class Measure(NamedTuple):
    """A statistic of the test period.

    Attributes:
        name: The value of the column `measure`.
        real: The real value.
        simulated: The mean over the runs, or the forecast.
        tolerance: The largest acceptable absolute error.
        naive: The naive forecast, for a measure of level.
        n_cases: The number of real consumers behind it, if it is about a small group.
    """

    name: str
    real: float
    simulated: float
    tolerance: float
    naive: float | None = None
    n_cases: int | None = None


class Total(NamedTuple):
    """A total for each test step. `naive` is its mean over as many steps before the cutoff."""

    real: Floats
    forecast: Floats
    naive: float


class Period(NamedTuple):
    """The real or simulated purchases of the test period.

    Attributes:
        purchases: The columns `step`, `consumer`, `item`, `rating` and `revenue`, and the flags
            `is_existing` (the consumer is in the train set), `is_one_off` (with one visit there),
            `is_repeat` (they had bought the item before) and `is_first_visit`. Orders also
            have the columns of `BasketScorer.add_scores`.
        n_known_items: The number of items in the train set. New items have higher ids.
    """

    purchases: pl.DataFrame
    n_known_items: int

    @property
    def existing(self) -> pl.DataFrame:
        return self.purchases.filter("is_existing")

    @property
    def newcomers(self) -> pl.DataFrame:
        return self.purchases.filter(~pl.col("is_existing"))

    @property
    def warm(self) -> pl.DataFrame:
        """The purchases whose consumer and item are both in the train set."""
        return self.existing.filter(pl.col("item") < self.n_known_items)

    @property
    def spending(self) -> Floats:
        """The revenue of each consumer who has any, in decreasing order."""
        consumers = self.purchases["consumer"].to_numpy()
        revenue = np.bincount(consumers, self.purchases["revenue"].to_numpy())
        return np.sort(revenue[revenue > 0].astype(float))[::-1]

    def sample_item_sales(self, n_purchases: int) -> Ints:
        """Count a sample of `warm` by item, since a Gini coefficient depends on the sample size."""
        items = np.random.default_rng(0).permutation(self.warm["item"].to_numpy())[:n_purchases]
        return np.bincount(items, minlength=self.n_known_items)

    def compute_mean(self, column: str) -> float:
        """Return the mean of `column` where it is not null, or 0 if it is null everywhere."""
        return float(self.purchases.select(pl.mean(column)).item() or 0)

    def compute_rating_share(self, lower_edges: Floats, bin_index: int) -> float:
        """Return the fraction of `warm` whose rating is in one bin."""
        bins = np.searchsorted(lower_edges[1:], self.warm["rating"].to_numpy(), side="right")
        return float(np.mean(bins == bin_index))


class Comparison(NamedTuple):
    """The real test period and simulations of it, for the same consumers.

    Attributes:
        real: The real period.
        runs: The simulated periods.
        n_steps: The length of the period.
        sampled_fraction: The fraction of the consumers that they cover.
        n_one_offs: The number of those consumers with one visit in the train set.
        rating_levels: The possible ratings, or empty for orders.
    """

    real: Period
    runs: list[Period]
    n_steps: int
    sampled_fraction: float
    n_one_offs: int
    rating_levels: Floats

    def compute_measures(self) -> Iterator[Measure]:
        """Yield the measures of shape that apply to this history."""
        periods = self.real, *self.runs
        n_steps = self.n_steps * self.sampled_fraction
        compare_rate = partial(self._compare, tolerance=RATE_TOLERANCE, is_relative=True)
        compare_share = partial(self._compare, tolerance=SHARE_TOLERANCE)

        yield compare_rate(
            "purchases per step, of known items", lambda period: len(period.warm) / n_steps
        )
        if any(len(period.warm) < len(period.existing) for period in periods):
            yield compare_rate(
                "purchases per step, with new items", lambda period: len(period.existing) / n_steps
            )
        if n_warm := min(len(period.warm) for period in periods):
            yield self._compare(
                "Gini of sales",
                lambda period: compute_gini(period.sample_item_sales(n_warm)),
                GINI_TOLERANCE,
            )
            edges, labels = _get_rating_bins(self.rating_levels)
            for index, label in enumerate(labels):
                share = partial(Period.compute_rating_share, lower_edges=edges, bin_index=index)
                yield self._compare(f"share of rating {label}", share, RATING_SHARE_TOLERANCE)
            if not labels:
                yield compare_share("repeat share", lambda period: period.warm["is_repeat"].mean())
                yield from self._compare_basket_scores()
        if self.n_one_offs:
            returning = pl.col("consumer").filter("is_one_off").n_unique()
            yield compare_share(
                "one-off consumers who come back",
                lambda period: period.purchases.select(returning).item() / self.n_one_offs,
                n_cases=self.n_one_offs,
            )
        if n_newcomers := self.real.newcomers["consumer"].n_unique():
            yield compare_rate(
                "new consumers' purchases per step",
                lambda period: len(period.newcomers) / n_steps,
                n_cases=n_newcomers,
            )
        if all(len(period.spending) for period in periods):
            yield compare_rate(
                "revenue per purchase", lambda period: period.purchases["revenue"].mean()
            )
            new_revenue = pl.col("revenue").filter(pl.col("item") >= self.real.n_known_items).sum()
            yield compare_share(
                "new items' share of revenue",
                lambda period: period.purchases.select(new_revenue).item() / period.spending.sum(),
            )
            yield self._compare(
                "spread of spend",
                lambda period: period.spending.std() / period.spending.mean(),
                SPREAD_TOLERANCE,
                is_relative=True,
            )
            yield compare_share(
                "top 1% of buyers' share of revenue",
                lambda period: _compute_top_share(period.spending, 0.01),
            )

    def compute_distributions(self) -> Iterator[tuple[str, float, str, float]]:
        """Yield rows of `FitCheck.distributions` for the real period and the first run."""
        periods = {"real": self.real, "simulated": self.runs[0]}
        n_warm = min(len(period.warm) for period in periods.values())
        if not n_warm:
            return
        fractions = np.linspace(0, 1, 51) ** 2
        quantiles = DECILES[1:-1]
        edges, _ = _get_rating_bins(self.rating_levels)
        for source, period in periods.items():
            sales = np.sort(period.sample_item_sales(n_warm))[::-1]
            basket_sizes = period.existing.group_by("step", "consumer").len()["len"].to_numpy()
            charts: dict[str, tuple[Any, Any]] = {
                "share of sales by share of items, best sellers first": (
                    fractions,
                    _compute_top_share(sales, fractions),
                ),
                "basket size by quantile": (quantiles, np.quantile(basket_sizes, quantiles)),
            }
            if len(period.spending):
                shares = _compute_top_share(period.spending, fractions)
                charts["share of revenue by share of buyers, largest first"] = fractions, shares
            if len(edges):
                shares = [period.compute_rating_share(edges, index) for index in range(len(edges))]
                charts["share by rating"] = edges, shares
            for chart, (x_values, y_values) in charts.items():
                for x, y in zip(x_values, y_values, strict=True):
                    yield chart, float(x), source, float(y)

    def _compare_basket_scores(self) -> Iterator[Measure]:
        columns = {"nearest co-purchases in the basket": "nearest_share"}
        columns |= {f"hit rate of {name}": name for name in HIT_STRATEGIES}
        for name, column in columns.items():
            yield self._compare(
                name,
                partial(Period.compute_mean, column=column),
                BASKET_TOLERANCE,
                is_relative=True,
                n_cases=self.real.purchases.filter(pl.col(column) > 0)["consumer"].n_unique(),
            )

    def _compare(
        self,
        name: str,
        statistic: Callable[[Period], Any],
        tolerance: float,
        *,
        is_relative: bool = False,
        n_cases: int | None = None,
    ) -> Measure:
        real = float(statistic(self.real))
        simulated = float(np.mean([statistic(period) for period in self.runs]))
        tolerance = tolerance * real if is_relative else tolerance
        return Measure(name, real, simulated, tolerance, n_cases=n_cases)


class Backtest(NamedTuple):
    """The result of `run_backtest`.

    Attributes:
        split: The history before the cutoff, and the test period.
        level: The forecast from `split.train`.
        fit_result: The fit to `split.train`.
        comparison: The source of the measures of shape.
        totals: The source of the measures of level. The last is revenue, or else purchases.
    """

    split: TrainTestSplit
    level: Level
    fit_result: FitResult
    comparison: Comparison
    totals: dict[str, Total]

    @property
    def cutoff(self) -> int:
        return self.split.train.last_step

    def compute_level_measures(self) -> Iterator[Measure]:
        """Yield the mean of each total over the test steps."""
        for name, total in self.totals.items():
            real = float(total.real.mean())
            yield Measure(
                name=f"{name} per step",
                real=real,
                simulated=float(total.forecast.mean()),
                tolerance=(REVENUE_TOLERANCE if name == "revenue" else RATE_TOLERANCE) * real,
                naive=total.naive,
                n_cases=int(total.real.sum()) if name == "new consumers" else None,
            )


def run_backtest(
    dataset: InteractionDataset, held_out_fraction: float, *, with_neighbors: bool
) -> Backtest:
    """Fit the start of `dataset`, and simulate the period of the next `TEST_FRACTION` of it.

    Args:
        dataset: The history.
        held_out_fraction: The fraction of the purchases after the cutoff.
        with_neighbors: Whether to fit the taste model `neighbors` too. The runs use `factors`.
    """
    cutoff = find_cutoff_step(dataset, held_out_fraction)
    train, test = split_by_mask(dataset, dataset.steps > cutoff)
    first_step = test.steps[0]
    last_step = test.last_step
    if held_out_fraction > TEST_FRACTION:
        last_step = find_cutoff_step(dataset, held_out_fraction - TEST_FRACTION)
    if last_step == dataset.last_step and dataset.last_step_fraction < MIN_LAST_STEP_FRACTION:
        last_step -= 1
    last_step = int(np.clip(last_step, first_step, first_step + MAX_TEST_STEPS))
    split = TrainTestSplit(train, test.select_rows(test.steps <= last_step))
    n_steps = last_step - cutoff
    level = fit_level(train, n_steps)
    fit_result = calibrate_market(
        train, level, n_steps, with_neighbors=with_neighbors, with_neighbor_complements=False
    )

    purchases = _add_derived_columns(_to_purchase_table(split, np.arange(test.n_consumers)))
    visit_counts = _count_visits(purchases, n_steps)
    comparison = _simulate_test_period(fit_result, split, visit_counts)
    totals = _compute_totals(level, fit_result, purchases, visit_counts)
    return Backtest(split, level, fit_result, comparison, totals)


def _simulate_test_period(
    fit_result: FitResult, split: TrainTestSplit, visit_counts: Floats
) -> Comparison:
    """Simulate `visit_counts` with no strategy, since the history already includes its effect."""
    train, test = split
    arrivals, returns = visit_counts
    n_steps = len(returns)
    parameters = fit_result.parameters
    assert parameters.calendar
    # A "week" as long as the run prescribes the value of every step.
    traffic = returns / (predict_returns(parameters.activity, arrivals) + 1e-12)
    calendar = attrs.evolve(
        parameters.calendar,
        arrivals=Forecast(weekly_factors=arrivals),
        traffic=Forecast(weekly_factors=traffic),
    )
    activity = attrs.evolve(parameters.activity, arrival_rate=float(arrivals.mean()))
    parameters = attrs.evolve(parameters, calendar=calendar, activity=activity)
    scenario = build_unsaved_scenario(fit_result._replace(parameters=parameters), n_steps, "check")

    run_budget = max(MIN_VISITS, MAX_CELLS / train.n_items) / visit_counts.sum()
    n_runs = int(np.clip(run_budget, 1, MAX_RUNS if train.paid is None else MAX_RUNS_WITH_PRICES))
    n_existing = int(np.clip(run_budget * train.n_consumers, 1, train.n_consumers))
    sampled_fraction = n_existing / train.n_consumers
    overrides = {
        "consumers.count": n_existing,
        "consumers.segments.new.per_step": sampled_fraction * arrivals.mean(),
    }
    logs = [run(scenario, "none", seed, values=overrides) for seed in range(n_runs)]

    # All runs have the same consumers, since a market that is sampled has only one run.
    existing = logs[0].consumers["history_consumer"][:n_existing].cast(pl.Int64).to_numpy()
    newcomers = np.random.default_rng(0).permutation(np.unique(test.consumers))
    newcomers = newcomers[newcomers >= train.n_consumers]
    consumers = np.append(existing, newcomers[: round(sampled_fraction * len(newcomers))])
    one_offs = np.flatnonzero(np.bincount(get_visits(train)["consumer"].to_numpy())[existing] == 1)

    scorer = None
    if train.ratings is None:
        scorer = BasketScorer(train, existing, repeats=fit_result.repeats)

    def build_period(purchases: pl.DataFrame) -> Period:
        purchases = _add_derived_columns(purchases).with_columns(
            is_existing=pl.col("consumer") < n_existing,
            is_one_off=pl.col("consumer").is_in(one_offs.tolist()),
            is_repeat=~pl.struct("consumer", "item").is_first_distinct(),
        )
        purchases = purchases.filter(pl.col("step") > 0)
        return Period(scorer.add_scores(purchases) if scorer else purchases, train.n_items)

    return Comparison(
        real=build_period(_to_purchase_table(split, consumers)),
        runs=[build_period(log.purchases) for log in logs],
        n_steps=n_steps,
        sampled_fraction=sampled_fraction,
        n_one_offs=len(one_offs),
        rating_levels=parameters.rating_levels,
    )


def _compute_totals(
    level: Level, fit_result: FitResult, purchases: pl.DataFrame, visit_counts: Floats
) -> dict[str, Total]:
    """Compare the market's expected totals, which have no seed noise, with the real ones."""
    parameters = fit_result.parameters
    train = parameters.dataset
    n_steps = visit_counts.shape[1]
    assert parameters.calendar
    forecast = level.predict_visits(train, n_steps)
    step = pl.col("step")
    test_purchases = purchases.filter(step > 0)
    n_naive_steps = min(n_steps, train.last_step)
    naive_purchases = purchases.filter(step > -n_naive_steps, step <= 0)
    naive_purchases = naive_purchases.with_columns(step + n_naive_steps)
    naive_visits = _count_visits(naive_purchases, n_naive_steps).mean(axis=1)
    totals = {
        "visits": Total(visit_counts.sum(axis=0), forecast.sum(axis=0), float(naive_visits.sum()))
    }
    if visit_counts[0].any() or forecast[0].sum() >= 1:
        totals["new consumers"] = Total(visit_counts[0], forecast[0], float(naive_visits[0]))

    visits, sales = level.predict(train, n_steps)
    forecasts = {"purchases": sales}
    if has_revenue(train):
        ones = np.ones(train.n_consumers)
        baskets = predict_sales_per_visit(train, level, parameters.activity, ones, n_steps)
        baskets *= parameters.calendar.basket.predict(train, n_steps)
        forecasts = {"purchases": visits * baskets.clip(1), "revenue": sales}
    for column, values in forecasts.items():
        real = _sum_by_step(test_purchases, n_steps, column).sum(axis=0)
        naive = float(_sum_by_step(naive_purchases, n_naive_steps, column).sum() / n_naive_steps)
        totals[column] = Total(real, values, naive)
    return totals


def _to_purchase_table(split: TrainTestSplit, consumers: Ints) -> pl.DataFrame:
    """Return the real purchases of `consumers` like a run's log, with their indices as ids."""
    purchases = pl.concat(
        pl.DataFrame(
            {
                "dataset_id": dataset.consumers,
                "step": dataset.steps - split.train.last_step,
                "item": dataset.items,
                "rating": dataset.ratings,
                "quantity": dataset.units,
                "price": dataset.paid,
            }
        )
        for dataset in split
    )
    ids = pl.DataFrame({"dataset_id": consumers}).with_row_index("consumer")
    return purchases.join(ids, "dataset_id", maintain_order="left")


def _add_derived_columns(purchases: pl.DataFrame) -> pl.DataFrame:
    return purchases.with_columns(
        purchases=1,
        revenue=(pl.col("price").cast(pl.Float64) * pl.col("quantity")).fill_null(0),
        is_first_visit=pl.col("step") == pl.col("step").min().over("consumer"),
    )


def _count_visits(purchases: pl.DataFrame, n_steps: int) -> Floats:
    visits = purchases.filter(pl.col("step") > 0).unique(["step", "consumer"])
    return _sum_by_step(visits, n_steps, "purchases")


def _sum_by_step(purchases: pl.DataFrame, n_steps: int, column: str) -> Floats:
    """Return the sums of `column` over first visits and over return visits, `(2, n_steps)`."""
    row_offsets = np.where(purchases["is_first_visit"].to_numpy(), 0, n_steps)
    cells = row_offsets + purchases["step"].to_numpy() - 1
    sums = np.bincount(cells, purchases[column].to_numpy(), 2 * n_steps)
    return sums.reshape(2, n_steps).astype(float)


def _compute_top_share(descending: Any, fraction: Floats | float) -> Any:
    """Return the share of the total that the first `fraction` of the values has."""
    cumulative = np.append(0, descending.cumsum()) / descending.sum()
    return np.interp(fraction, np.linspace(0, 1, len(cumulative)), cumulative)


def _get_rating_bins(levels: Floats) -> tuple[Floats, list[str]]:
    """Return the lower edge and the label of each bin of ratings."""
    if len(levels) <= MAX_RATING_BINS:
        return levels, [f"{level:g}" for level in levels]
    edges = levels[0] + np.ptp(levels) * DECILES[:-1]
    return edges, [f"{low:.3g} to {high:.3g}" for low, high in pairwise([*edges, levels[-1]])]
