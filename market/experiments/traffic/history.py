"""The metrics that a real shop can measure, evaluated on a fitted market's history."""

from functools import partial

import numpy as np
import polars as pl
import scipy

from market.log.reader import Log
from market.log.schema import VISIT_KEY
from market.measures.aggregation import by_step, scan_sales
from market.measures.base import Metric
from market.model.fitted.dataset import InteractionDataset
from strategies._utils.arrays import Floats

CAPPED_REVENUE = "capped_revenue"
CAP_QUANTILE = 0.99  # of the revenue of a visit in the history
HOURS_PER_WEEK = 168
COVARIATE_WEEKS = 52  # a whole year, so that a seasonal consumer has a covariate


class ConsumerHistory:
    """Each consumer's real metrics on each step.

    Attributes:
        amounts: By metric, a sparse array of shape `(n_consumers, n_steps)`.
        revenue_cap: The most that a visit adds to `capped_revenue`, or None without prices.
        step_weeks: The length of a step in weeks.
    """

    def __init__(self, dataset: InteractionDataset) -> None:
        def sum_by_visit(values: Floats) -> "scipy.sparse.csc_array":
            shape = dataset.n_consumers, dataset.last_step
            return scipy.sparse.csc_array((values, (dataset.consumers, dataset.steps - 1)), shape)

        self.step_weeks = dataset.step_hours / HOURS_PER_WEEK
        self.revenue_cap: float | None = None
        self.amounts = {
            "purchases": sum_by_visit(np.ones(len(dataset))),
            "units": sum_by_visit(dataset.units),
        }
        if dataset.paid is not None:
            revenue = sum_by_visit(dataset.paid * dataset.units)
            self.revenue_cap = float(np.quantile(revenue.data, CAP_QUANTILE))
            capped = revenue.copy()
            capped.data = revenue.data.clip(max=self.revenue_cap)
            # An assumed margin is a constant share of revenue, with the same relative variance.
            self.amounts |= {"revenue": revenue, CAPPED_REVENUE: capped, "margin": revenue}
        if dataset.margin is not None:
            self.amounts["margin"] = sum_by_visit(dataset.margin[dataset.items] * dataset.units)

    def sum_steps(self, metric: str, start: int, stop: int) -> Floats:
        """Return each consumer's total over the step indices `start:stop`, `(n_consumers,)`."""
        return np.asarray(self.amounts[metric][:, max(0, start) : stop].sum(axis=1))

    def compute_covariate(self, metric: str, start: int) -> Floats:
        """Return CUPED's covariate for a test from the step index `start`, `(n_consumers,)`."""
        return self.sum_steps(metric, start - round(COVARIATE_WEEKS / self.step_weeks), start)


def build_capped_revenue(cap: float) -> Metric:
    """Return the metric `capped_revenue`. `cap` must predate the test, so that no arm moves it."""
    return Metric(CAPPED_REVENUE, partial(_sum_capped_revenue, cap))


def _sum_capped_revenue(cap: float, log: Log) -> pl.DataFrame:
    """The step's revenue, with each visit's capped at the history's 99th percentile."""
    revenue = (pl.col("price") * pl.col("quantity")).sum().clip(upper_bound=cap)
    visits = scan_sales(log).group_by(VISIT_KEY, maintain_order=True).agg(revenue=revenue)
    return by_step(log, visits, pl.col("revenue").sum())
