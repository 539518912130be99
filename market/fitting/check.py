"""The saved result of a fit's backtests."""

from typing import Any, Self

import attrs
import numpy as np
import polars as pl

from market.config.loading import ScenarioLike, load_scenario
from market.statistics import Estimate, get_t_critical_value
from strategies._utils.errors import InputError

_MEASURE_COLUMNS = {
    "measure": pl.String,
    "real": pl.Float64,
    "simulated": pl.Float64,
    "tolerance": pl.Float64,
}
# Tables are saved as lists of rows, so the order of the columns is part of the format.
SCHEMAS: dict[str, dict[str, Any]] = {
    "measures": {
        **_MEASURE_COLUMNS,
        "within": pl.Boolean,
        "kind": pl.String,
        "error": pl.Float64,
        "naive": pl.Float64,
        "naive_error": pl.Float64,
    },
    "prediction": {
        "measure": pl.String,
        "model": pl.Float64,
        "baseline": pl.Float64,
        "better": pl.Boolean,
    },
    "distributions": {
        "chart": pl.String,
        "x": pl.Float64,
        "source": pl.String,
        "value": pl.Float64,
    },
    "backtests": {
        **_MEASURE_COLUMNS,
        "naive": pl.Float64,
        "cases": pl.Int64,
        "kind": pl.String,
        "cutoff": pl.Int64,
        "steps": pl.Int64,
    },
    "errors": {"total": pl.String, "steps": pl.Int64, "error": pl.Float64, "backtests": pl.Int64},
    "forecast": {
        "total": pl.String,
        "steps": pl.Int64,
        "forecast": pl.Float64,
        "period_before": pl.Float64,
        "last_year": pl.Float64,
    },
    "response": {"key": pl.String, "value": pl.Float64, "low": pl.Float64, "high": pl.Float64},
}
# The backtested total whose forecast error applies to each metric.
TOTALS_BY_METRIC = {
    "visits": "visits",
    "impressions": "visits",
    "purchases": "purchases",
    "ratings": "purchases",
    "units": "revenue",
    "revenue": "revenue",
    "margin": "revenue",
}


@attrs.frozen(eq=False, kw_only=True)
class FitCheck:
    """How well a fitted market predicted periods of its history that it was not fitted to.

    Attributes:
        verdict: The findings, one on each line.
        warnings: The lines of `verdict` that should accompany any result.
        measures: The real and simulated value of each measure, averaged over the backtests.
        prediction: The test of each taste model against a baseline.
        distributions: The points of the report's charts, from the last backtest.
        backtests: The measures of each backtest.
        errors: The relative forecast error of each total, by number of steps.
        forecast: The visits and sales of a default run, beside those of earlier periods.
        response: Each scenario key that exposures determined, with its 95% interval.
        starts: The date of a run's first step, or None if the history has no times.
        step: The step length.
        price_sensitivity: The fields of its estimate, or None if the history has no prices.
        substitution: Likewise.
        grade: `good`, `fair`, `poor` or `unproven`, or None before format 3.
    """

    verdict: str
    warnings: list[str]
    measures: pl.DataFrame
    prediction: pl.DataFrame
    distributions: pl.DataFrame
    backtests: pl.DataFrame
    errors: pl.DataFrame
    forecast: pl.DataFrame
    response: pl.DataFrame
    starts: str | None = None
    step: str | None = None
    price_sensitivity: dict[str, Any] | None = None
    substitution: dict[str, Any] | None = None
    grade: str | None = None

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Build a check from the result of `to_dict`."""
        # These keys are absent before format 3.
        fields = {"forecast": [], "response": [], "substitution": None} | fields
        return cls(
            verdict=str(fields["verdict"]),
            warnings=list(map(str, fields["warnings"])),
            **{name: pl.DataFrame(fields[name], SCHEMAS[name], orient="row") for name in SCHEMAS},
            starts=fields["starts"],
            step=fields["step"],
            price_sensitivity=fields["price_sensitivity"],
            substitution=fields["substitution"],
            grade=fields.get("grade"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON-compatible data, with each table as a list of rows."""
        tables = {name: getattr(self, name).rows() for name in SCHEMAS}
        return attrs.asdict(self, recurse=False) | tables

    def has_forecast_error(self, metric: str) -> bool:
        """Return whether the backtests measured a forecast error that applies to `metric`."""
        return TOTALS_BY_METRIC.get(metric, "") in self.errors["total"]

    def add_forecast_error(self, total: Estimate, metric: str, steps: int) -> Estimate:
        """Widen an interval over seeds by the backtests' forecast error.

        Args:
            total: The sum or mean of `metric` over the steps. Do not pass a difference between
                strategies, which is paired and has no such error.
            metric: The metric's name. If it has no forecast error, `total` is returned unchanged.
            steps: The number of steps that `total` covers.
        """
        if not (self.has_forecast_error(metric) and total.mean > 0):
            return total
        errors = self.errors.filter(total=TOTALS_BY_METRIC[metric])
        error = np.interp(steps, errors["steps"].to_numpy(), errors["error"].to_numpy())
        # Beyond the longest backtest, the error is assumed to grow like a random walk.
        error *= max(1, steps / errors["steps"][-1]) ** 0.5
        forecast_half_width = get_t_critical_value(errors["backtests"][0]) * error * total.mean
        seed_half_width = np.nan_to_num(total.high - total.mean)
        half_width = float(np.hypot(seed_half_width, forecast_half_width))
        return Estimate(total.mean, max(0.0, total.mean - half_width), total.mean + half_width)


def fit_check(scenario: ScenarioLike) -> FitCheck | None:
    """Return the check that `fit` saved with `scenario`, or None if it is not a fitted market.

    Raises:
        InputError: If the scenario cannot be loaded, or its check is damaged.
    """
    fitted = load_scenario(scenario).fitted
    if not fitted:
        return None
    try:
        return FitCheck.from_dict(fitted.parameters.check)
    except (KeyError, TypeError, pl.exceptions.PolarsError):
        raise InputError(f"{fitted.arrays} holds a damaged fit check; repeat the fit") from None
