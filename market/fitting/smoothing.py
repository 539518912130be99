"""Two forecasts of a rate, each with its backtest error: by its recent level, and by last year."""

import math
from typing import NamedTuple, Self

import attrs
import numpy as np
from scipy.linalg import solve_banded
from scipy.ndimage import gaussian_filter1d, uniform_filter1d

from market.model.fitted.dataset import HOURS_PER_UNIT, InteractionDataset
from market.model.fitted.parameters import Forecast, compute_damped_steps
from strategies._utils.arrays import Floats

DAYS_PER_YEAR = 365
WEEKS_PER_YEAR = 52
HOURS_PER_WEEK = int(HOURS_PER_UNIT["w"])
MIN_MASKED_STEPS = 4  # a shorter series needs its first step

RELATIVE_HALF_LIVES = 1 / 8, 1 / 4, 1 / 2, 1, 2, 4, 16  # of a step's weight, over the lead time
MAX_LOG_GROWTH = np.log(2)  # a trend can at most double or halve a rate
ERROR_EXPONENT = 2  # a smoother's weight is its squared error to the negative of this power
CLOSURE_THRESHOLD = 10  # a step with a count of 0, where this much was expected, is a closure

BANDWIDTHS_DAYS = 2, 4, 8, 16, 32  # of the kernel that smooths last year's rates
YEARLY_GROWTH_STD = 0.2  # of the prior on the growth of the log rate in a year
YEARLY_DAMPING_YEARS = 3
MIN_UNTESTED_ERROR = 0.05  # assumed for last year's seasons, where no backtest can measure it


class RateForecast(NamedTuple):
    """A forecast, and its root mean square log error over the lead time in the backtests."""

    forecast: Forecast
    error: float


class RateSeries(NamedTuple):
    """Counts per unit of exposure, in each step of a history.

    Attributes:
        dataset: The history, for its dates.
        counts: `(n_steps,)`.
        exposure: `(n_steps,)`, including the weekly factors.
        weekly: A constant forecast with those factors.
    """

    dataset: InteractionDataset
    counts: Floats
    exposure: Floats
    weekly: Forecast

    @classmethod
    def from_counts(cls, dataset: InteractionDataset, counts: Floats, exposure: Floats) -> Self:
        """Fit the weekly factors of `counts` per unit of `exposure`.

        Step 1 is masked, because a history may start partway through it.
        """
        weekly = Forecast(weekly_factors=_fit_weekly_factors(dataset, counts, exposure))
        exposure = exposure * weekly.get_seasonality(dataset, dataset.run_steps)
        if len(counts) >= MIN_MASKED_STEPS:
            counts, exposure = (np.append(0, values[1:]) for values in (counts, exposure))
        return cls(dataset, counts, exposure, weekly)

    @property
    def open_exposure(self) -> Floats:
        """`exposure`, but 0 in the steps in which the shop was closed."""
        expected = self.exposure * self.counts.sum() / self.exposure.sum()
        return np.where((self.counts == 0) & (expected >= CLOSURE_THRESHOLD), 0, self.exposure)

    def forecast_from_recent(self, horizon: int) -> RateForecast:
        """Continue the recent level and its damped trend."""
        trend, rates = fit_trend(self.counts, self.open_exposure, horizon)
        forecast = attrs.evolve(trend, weekly_factors=self.weekly.weekly_factors)
        lead = self._choose_common_lead(horizon)
        errors = self._compute_errors(rates * _sum_ahead(self.exposure, lead), lead)
        return RateForecast(forecast, self._average_errors(errors, lead))

    def forecast_from_last_year(self, horizon: int) -> RateForecast:
        """Repeat last year's smoothed rates, times the recent growth over a year earlier."""
        year = count_steps_per_year(self.dataset)
        lead = self._choose_common_lead(horizon)
        _, counts, exposure, _ = self
        rates, noise = _smooth_rates(counts, exposure, self.dataset.step_hours)

        # The growth that was known after each step, shrunk toward 0 by its sampling variance.
        is_paired = _delay(exposure, year) > 0
        expected = exposure * _delay(rates, year)
        decay = 0.5 ** (1 / lead)
        paired = [counts * is_paired, expected * is_paired, exposure * is_paired / exposure.mean()]
        observed_sums, expected_sums, n_pairs = _sum_with_decay(paired, decay)
        weights = n_pairs / (n_pairs + 2 * noise / YEARLY_GROWTH_STD**2 + 1e-12)
        growths = weights * self._compute_log_ratio(observed_sums, expected_sums)

        errors = self._compute_errors(np.exp(growths) * _sum_ahead(expected, lead), lead)
        # A backtest needs a year before its cutoff, so the errors of earlier cutoffs are assumed.
        drift = self._estimate_drift(rates, lead)
        errors[: year - 1] = np.sqrt(MIN_UNTESTED_ERROR**2 + drift**2 + 2 * noise / lead)
        return RateForecast(self.repeat_last_year(growths[-1]), self._average_errors(errors, lead))

    def repeat_last_year(self, log_growth: float) -> Forecast:
        """Repeat last year's smoothed rates, whose logarithm grows by `log_growth` in a year."""
        dataset = self.dataset
        year = count_steps_per_year(dataset)
        rates, _ = _smooth_rates(self.counts, self.exposure, dataset.step_hours)
        steps = dataset.run_steps[-year:]
        days = dataset.get_year_bins(steps, DAYS_PER_YEAR)
        detrended = rates[-year:] * np.exp(-log_growth * steps / year)
        return attrs.evolve(
            self.weekly,
            growth=float(log_growth / year),
            damping=float(YEARLY_DAMPING_YEARS * year),
            yearly_factors=np.interp(range(DAYS_PER_YEAR), days, detrended, period=DAYS_PER_YEAR),
        )

    def _choose_common_lead(self, horizon: int) -> int:
        """Return the lead time of both methods' errors. Last year reaches only a year ahead."""
        return min(count_steps_per_year(self.dataset), _choose_lead(len(self.counts), horizon))

    def _estimate_drift(self, rates: Floats, lead: int) -> Floats:
        """Return the log error that a change in the shop, such as a launch, adds to last year's."""
        year = count_steps_per_year(self.dataset)
        overlap = len(rates) - year
        if overlap >= lead:  # scale the yearly change to the lead time, as in a random walk
            change = self._compute_log_ratio(rates[-overlap:].sum(), rates[:overlap].sum())
            return np.asarray(change * np.sqrt(lead / year))
        # Seasons can explain any first rate within the recent range, which excludes closures.
        low, high = np.quantile(rates[-year // 2 :], [0.2, 1])
        return self._compute_log_ratio(rates[0].clip(low, high), rates[0])

    def _compute_errors(self, predicted: Floats, lead: int) -> Floats:
        """Return the log error of the total of the `lead` steps after each step that has them."""
        return self._compute_log_ratio(predicted, _sum_ahead(self.counts, lead))[:-lead]

    def _average_errors(self, errors: Floats, lead: int) -> float:
        """Cover the second half of the history, and at least a year, which has every season."""
        n_cutoffs = max(count_steps_per_year(self.dataset), len(self.counts) // 2)
        errors = errors[1 + lead // 4 :][-n_cutoffs:]  # the first cutoffs have too little data
        return float(np.sqrt(errors @ errors / max(1, len(errors))))

    def _compute_log_ratio(self, numerator: Floats, denominator: Floats) -> Floats:
        pseudo_count = 1e-3 * self.counts.mean() + 1e-12
        return np.asarray(np.log((numerator + pseudo_count) / (denominator + pseudo_count)))


def count_steps_per_year(dataset: InteractionDataset) -> int:
    """Return the steps in 52 weeks, after which the days of the week align again."""
    return max(1, round(WEEKS_PER_YEAR * HOURS_PER_WEEK / dataset.step_hours))


def has_full_year(dataset: InteractionDataset) -> bool:
    """Return whether `dataset` has dates and spans at least 52 weeks."""
    hours = dataset.last_step * dataset.step_hours
    return dataset.start is not None and hours >= WEEKS_PER_YEAR * HOURS_PER_WEEK


def fit_trend(counts: Floats, exposure: Floats, horizon: int) -> tuple[Forecast, Floats]:
    """Fit the level and damped trend of `counts` per unit of `exposure`, both `(n_steps,)`.

    The result is a weighted mean of exponential smoothers, each with and without a trend. Their
    weights come from their errors in forecasting totals in the second half of the series. If that
    mean does not beat the naive forecast there, the result is the rate of the last `horizon` steps.

    Returns:
        The forecast, and the mean rate that its method forecasts after each step.
    """
    lead = _choose_lead(len(counts), horizon)
    cutoffs = np.arange(max(0, len(counts) // 2 - 1), len(counts) - lead)
    test_counts, test_exposure = (_sum_ahead(values, lead) for values in (counts, exposure))

    def compute_error(rates: Floats) -> Floats:
        """Use relative errors, so that a past period of high volume does not dominate."""
        predicted = rates * test_exposure
        residuals = ((predicted - test_counts) / (predicted + test_counts + 1e-12))[..., cutoffs]
        return np.asarray(1e-12 + residuals**2 @ np.linspace(0, 2, len(cutoffs) + 1)[1:])

    smoothers = [
        _smooth_exponentially(counts, exposure, fraction * lead, lead)
        for fraction in RELATIVE_HALF_LIVES
    ]
    levels, growths = np.concatenate(smoothers, axis=1)
    rates = levels * np.exp(growths * compute_damped_steps(np.arange(1, lead + 1), lead).mean())
    errors = compute_error(rates)
    weights = (errors.min() / errors) ** ERROR_EXPONENT
    mean_rates = np.average(rates, axis=0, weights=weights)

    window_counts, window_exposure = (
        np.convolve(values, np.ones(horizon))[: len(values)] for values in (counts, exposure)
    )
    naive_rates = window_counts / (window_exposure + 1e-12)
    if compute_error(naive_rates) <= compute_error(mean_rates):
        return Forecast(level=float(naive_rates[-1])), naive_rates
    level, growth = np.average([levels[:, -1], growths[:, -1]], axis=1, weights=weights)
    return Forecast(level=float(level), growth=float(growth), damping=float(lead)), mean_rates


def _choose_lead(n_steps: int, horizon: int) -> int:
    """Return the length of a backtest's test period."""
    return int(np.clip(n_steps // 4, 1, horizon))


def _sum_ahead(values: Floats, n_steps: int) -> Floats:
    """Return, for each step, the sum of the values of up to `n_steps` later steps."""
    sums = np.pad(values.cumsum(), (0, n_steps), "edge")
    return np.asarray(sums[n_steps:] - sums[:-n_steps])


def _sum_with_decay(series: list[Floats], decay: float) -> Floats:
    """Return `sums[step] = values[step] + decay * sums[step - 1]` for each of `series`.

    `scipy.signal.lfilter` gives the same, but importing it takes a large part of a small fit.
    """
    diagonals = np.outer([0, 1, -decay], np.ones(len(series[0])))
    return np.asarray(solve_banded((1, 1), diagonals, np.transpose(series)).T)


def _delay(values: Floats, n_steps: int) -> Floats:
    """Return, for each step, the value `n_steps` earlier, or 0."""
    return np.pad(values, (n_steps, 0))[: len(values)]


def _smooth_rates(counts: Floats, exposure: Floats, step_hours: float) -> tuple[Floats, float]:
    """Smooth with the Gaussian kernel that best predicts each step from the others.

    Returns:
        The rate in each step, and the relative variance of one step's count about its prediction.
    """
    mean_rate = counts.sum() / exposure.sum()
    prior = 1e-9 * exposure.mean()
    series = np.array([counts, exposure])
    results = []
    for days in BANDWIDTHS_DAYS:
        bandwidth = max(0.3, 24 * days / step_hours)  # a narrower kernel would reach no other step
        sums = gaussian_filter1d(series, bandwidth, mode="constant")
        center_weight = gaussian_filter1d(np.ones(1), bandwidth, mode="constant")
        rates, held_out_rates = (
            (total + prior * mean_rate) / (total_exposure + prior)
            for total, total_exposure in (sums, (sums - center_weight * series).clip(0))
        )
        squared_error = np.mean((counts - exposure * held_out_rates) ** 2)
        results.append((rates, float(squared_error / (counts.mean() ** 2 + 1e-12))))
    return min(results, key=lambda result: result[1])


def _fit_weekly_factors(dataset: InteractionDataset, counts: Floats, exposure: Floats) -> Floats:
    """Fit a factor for each step of the week, shrunk toward 1 by its sampling variance."""
    hours = dataset.step_hours
    period = HOURS_PER_WEEK // math.gcd(HOURS_PER_WEEK, int(hours))
    if dataset.start is None or hours >= HOURS_PER_WEEK or dataset.last_step < 3 * period:
        return np.ones(1)
    mean_counts, mean_exposure = uniform_filter1d(np.array([counts, exposure]), period)
    baseline = exposure * mean_counts / (mean_exposure + 1e-9)
    phase = (dataset.run_steps - 1) % period
    expected = np.bincount(phase, baseline) + 1e-9
    factors = (np.bincount(phase, counts) + 1e-9) / expected
    noise = np.bincount(phase, (counts - baseline * factors[phase]) ** 2) / expected**2
    noise *= dataset.last_step / (dataset.last_step - 2 * period)  # degrees of freedom of the means
    signal = max(1e-12, np.mean((factors - 1) ** 2 - noise))
    factors = 1 + (factors - 1) * signal / (signal + noise)
    return np.asarray(factors / factors.mean())


def _smooth_exponentially(counts: Floats, exposure: Floats, half_life: float, lead: int) -> Floats:
    """Estimate the level and growth at each step from the steps so far, by weighted least squares.

    Returns:
        `(2, 2, n_steps)`: the level and the growth, each without and with a trend.
    """
    decay = 0.5 ** (1 / half_life)
    step = np.arange(len(counts), dtype=float)
    series = [exposure, counts, exposure * step, counts * step, exposure * step**2]
    total_exposure, *sums = _sum_with_decay(series, decay)
    mean_rate, mean_step, mean_product, mean_square = np.array(sums) / (total_exposure + 1e-12)
    step_variance = np.maximum(mean_square - mean_step**2, 0)
    slope = (mean_product - mean_rate * mean_step) / (step_variance + 1)
    max_growth = MAX_LOG_GROWTH / np.maximum(lead, step - mean_step)
    growth = (slope / (mean_rate + 1e-12)).clip(-max_growth, max_growth)
    level = mean_rate * np.exp(growth * (step - mean_step))
    return np.array([[mean_rate, level], [np.zeros_like(growth), growth]])
