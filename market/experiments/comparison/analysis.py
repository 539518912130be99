"""A study's statistics: per-run values, means, comparison groups and the summary table."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np
import polars as pl

from market.experiments.assumptions import MONEY_TOTALS, Assumption, list_assumptions
from market.experiments.comparison.design import ComparisonDesign, Condition, MetricInfo, Role
from market.experiments.comparison.fallback import placement_fallback_share
from market.experiments.comparison.sensitivity import estimate_best_probabilities
from market.experiments.result import (
    ExperimentMetadata,
    ExperimentResult,
    RunRecord,
    add_run_columns,
)
from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS
from market.measures.aggregation import Window, WindowLike
from market.measures.base import Metric, use_deterministic_sums
from market.measures.compute import metrics, resolve_metrics
from market.measures.registry import BUILTIN_METRICS, SIGNED_METRICS, normalize_metric_list
from market.simulation.fallback import MAX_FALLBACK_SHARE
from market.statistics import (
    Estimate,
    PairedDifference,
    classify_difference,
    estimate,
    estimate_by_group,
    get_estimate_columns,
    predict_draw,
)
from strategies._utils.arrays import Floats

ComparisonGroups = dict[str, dict[int, str]]  # by market, each condition's label by index

WITHHELD_VERDICT = "mostly fallback"
_FALLBACK_METRICS = ("fallback_share", placement_fallback_share.name)
_DRAW_COLUMNS = [*get_estimate_columns("gain"), "gain_coverage", "probability_best"]
_SUMMARY_SCHEMA = {
    "condition": pl.Int64,
    "metric": pl.String,
    "segment": pl.String,
    "seeds": pl.Int64,
    **dict.fromkeys(get_estimate_columns("mean"), pl.Float64),
    **dict.fromkeys(get_estimate_columns("difference"), pl.Float64),
    **dict.fromkeys(get_estimate_columns("change"), pl.Float64),
    "baseline": pl.String,
    "verdict": pl.String,
    **dict.fromkeys(get_estimate_columns("over_none"), pl.Float64),
    **dict.fromkeys(_DRAW_COLUMNS, pl.Float64),
}


class StudyAnalysis:
    """The statistics of a study, by condition index, as findings and reports read them.

    Args:
        result: Its values have the columns `condition, seed, step, segment, metric, value`.
        custom_metrics: The metric objects that the user passed, by name. They are never saved.
        trials: The sensitivity trials of a study of format 1 or 2, by name.
    """

    def __init__(
        self,
        result: ExperimentResult[ComparisonDesign],
        custom_metrics: Mapping[str, Metric],
        trials: Mapping[str, "StudyAnalysis"] | None = None,
    ) -> None:
        self.result = result
        self.design = result.design
        self.objective = result.design.objective
        self.metric_info = result.design.metric_info
        self.trials = trials or {}
        self._custom_metrics = custom_metrics

    @classmethod
    def from_log(cls, log: Log, names: Any = None) -> Self:
        """Present one run as a study of the metrics `names`, so that it has the same charts."""
        manifest = log.manifest
        by_name = {metric.name: metric for metric in resolve_metrics(log, names)}
        label = manifest.strategy or "history"
        seed = manifest.seed or 0
        design = ComparisonDesign(
            objective=manifest.objective if manifest.objective in by_name else next(iter(by_name)),
            conditions=[Condition(strategy=label, family=label)],
            metric_info={name: MetricInfo.from_metric(by_name[name]) for name in by_name},
            window=None,
        )
        result = ExperimentResult(
            name=manifest.name,
            design=design,
            seeds=[seed],
            runs=[RunRecord(condition=0, seed=seed, directory="", error=None)],
            values=add_run_columns(metrics(log, by_name.values()), condition=0, seed=seed),
            metadata=ExperimentMetadata.from_manifest(manifest),
            single_log=log,
        )
        return cls(result, by_name)

    @cached_property
    def steps(self) -> Window:
        """The first and the last step that were measured."""
        return Window(*self.result.values.select(pl.min("step"), last=pl.max("step")).row(0))

    @cached_property
    def segments(self) -> list[str]:
        """The consumers' segments, without the one that stands for all consumers."""
        segments = self.result.values["segment"].unique(maintain_order=True)
        return [segment for segment in segments if segment != ALL_SEGMENTS]

    @property
    def lower_is_better(self) -> bool:
        return self.metric_info[self.objective].lower_is_better

    @property
    def reports_totals(self) -> bool:
        """Whether the verdict states amounts of money, as totals over the measured steps."""
        return self.objective in MONEY_TOTALS and "steps" not in self.design.varied_keys

    @cached_property
    def assumptions(self) -> list[Assumption]:
        """The uncertain keys that can affect the objective, whether they were drawn or held."""
        return list_assumptions(self.result.metadata, self.objective, self.design.varied_keys)

    @cached_property
    def draws(self) -> dict[str, list[Any]]:
        """The value on each seed of those of `assumptions` that were drawn."""
        keys = {assumption.key for assumption in self.assumptions}
        return {key: values for key, values in self.design.draws.items() if key in keys}

    @cached_property
    def groups(self) -> ComparisonGroups:
        """The conditions that are compared with each other, each group with its baseline first.

        Strategies are compared within a market. With a single strategy, its markets are compared.
        """
        withheld = self.withheld_conditions
        groups: ComparisonGroups = defaultdict(dict)
        for index, condition in enumerate(self.design.conditions):
            if condition.role is not Role.REFERENCE:
                groups[condition.market][index] = condition.strategy
        if len(groups) > 1 and all(len(group) == 1 for group in groups.values()):
            groups = {"": {index: market for market, (index,) in groups.items()}}
        # A condition without figures goes last, since it cannot be the baseline.
        return {
            market: dict(sorted(group.items(), key=lambda entry: entry[0] in withheld))
            for market, group in groups.items()
        }

    @property
    def comparison_count(self) -> int:
        """The number of differences from a baseline, for the Bonferroni correction."""
        return sum(len(group) - 1 for group in self.groups.values())

    @cached_property
    def no_slate_conditions(self) -> dict[int, int]:
        """For each condition with slates, the condition of its market that shows none.

        The intervals of gains over no slate are corrected for this many comparisons.
        """
        by_role = defaultdict(list)
        for index, condition in enumerate(self.design.conditions):
            by_role[condition.role].append(index)
        matches = self.match_by_market(by_role[Role.REFERENCE] or by_role[Role.NO_SLATE_CANDIDATE])
        return {index: match for index, match in matches.items() if index != match}

    @cached_property
    def withheld_conditions(self) -> dict[int, float]:
        """The conditions that have no figures, since fallback made most of their slates."""
        return self.find_fallback_shares(ALL_SEGMENTS)

    @cached_property
    def summary(self) -> pl.DataFrame:
        """A row for each metric, segment and condition."""
        rows = []
        for metric, segment in self._run_values:
            probabilities: dict[int, float] = {}
            if self.draws and self.comparison_count:
                for market in self.groups:
                    probabilities |= self.estimate_best_probabilities(market, metric, segment)
            rows += [
                self._summarize_condition(index, metric, segment)
                | {"probability_best": probabilities.get(index)}
                for index in range(len(self.design.conditions))
            ]
        summary = pl.DataFrame(rows, _SUMMARY_SCHEMA).fill_nan(None)
        if not self.no_slate_conditions:
            summary = summary.drop(get_estimate_columns("over_none"))
        return summary if self.draws else summary.drop(_DRAW_COLUMNS)

    @cached_property
    def costs(self) -> pl.DataFrame:
        """Each condition's `cpu_seconds`: a median, since a worker's first run pays for imports."""
        rows = [(run.condition, run.cpu_seconds) for run in self.result.runs]
        runs = pl.DataFrame(rows, {"condition": pl.Int64, "cpu_seconds": pl.Float64}, orient="row")
        return runs.group_by("condition").median().sort("condition")

    def match_by_market(self, indices: Collection[int]) -> dict[int, int]:
        """Map each condition to the one of `indices` that has the same market, if any."""
        conditions = self.design.conditions
        by_market = {conditions[index].market: index for index in indices}
        return {
            index: by_market[condition.market]
            for index, condition in enumerate(conditions)
            if condition.market in by_market
        }

    def find_fallback_shares(self, segment: str) -> dict[int, float]:
        """Return the fallback's share of each strategy's positions, if it is above the maximum."""
        # Pages that have their own strategy say nothing about the compared one.
        metric = "fallback_share"
        if self.result.metadata.site.fixed_specs:
            metric = placement_fallback_share.name
        values = self.get_run_values(metric, segment)
        shares = {
            index: estimate(values[index]).mean
            for index, condition in enumerate(self.design.conditions)
            if condition.role is Role.CANDIDATE
        }
        return {index: share for index, share in shares.items() if share > MAX_FALLBACK_SHARE}

    def get_run_values(self, metric: str, segment: str = ALL_SEGMENTS) -> Floats:
        """Return each run's value, shape `(n_conditions, n_seeds)`: NaN if missing or withheld."""
        if (metric, segment) not in self._run_values:
            return self.result.pivot_by_seed(self.result.values.clear(), "value")
        values = self._run_values[metric, segment].copy()
        if metric not in _FALLBACK_METRICS:
            values[list(self.withheld_conditions)] = np.nan
        return values

    def aggregate_runs(self, rows: pl.DataFrame) -> dict[tuple[str, str], Floats]:
        """Reduce each run in `rows` to its mean over the steps, or a running metric's last value.

        Returns:
            An array of shape `(n_conditions, n_seeds)` for each metric and segment.
        """
        keys = "metric", "segment", "condition", "seed"
        with use_deterministic_sums():
            groups = rows.rechunk().group_by(keys, maintain_order=True)
            runs = groups.agg(mean=pl.mean("value"), last=pl.last("value"))
        tables = {}
        for (metric, segment), part in runs.partition_by(keys[:2], as_dict=True).items():
            column = "last" if self.metric_info[metric].running else "mean"
            tables[metric, segment] = self.result.pivot_by_seed(part, column)
        return tables

    def estimate_mean(self, condition: int, metric: str, segment: str = ALL_SEGMENTS) -> Estimate:
        """Estimate a mean over seeds. In a fitted market, a total includes the forecast's error."""
        mean = estimate(self.get_run_values(metric, segment)[condition])
        check = self.result.metadata.fit_check
        if check is None or np.isnan(mean.mean):
            return mean
        return check.add_forecast_error(mean, metric, self.steps.length)

    def estimate_best_probabilities(
        self, market: str, metric: str, segment: str = ALL_SEGMENTS
    ) -> dict[int, float]:
        """Return the share of seeds on which each condition of a group that has a value is best."""
        values = self.get_run_values(metric, segment)
        indices = [index for index in self.groups[market] if not np.isnan(values[index]).all()]
        scores = -values[indices] if self.metric_info[metric].lower_is_better else values[indices]
        return dict(zip(indices, estimate_best_probabilities(scores).tolist(), strict=True))

    def estimate_bands(self, rows: pl.DataFrame, by: list[str]) -> pl.DataFrame:
        """Apply `estimate_by_group` per `metric`, and clip at 0 what cannot be negative."""
        bands = estimate_by_group(rows, list(dict.fromkeys([*by, "metric"])))
        is_clipped = pl.col("metric").is_in(self._nonnegative_metrics) & (pl.col("mean") >= 0)
        return bands.with_columns(
            low=pl.when(is_clipped).then(pl.col("low").clip(0)).otherwise("low")
        )

    def get_first_log(self) -> Log:
        """Open the log of the first successful run."""
        _, log = next(self.result.iter_logs())
        return log

    def compute_metrics(
        self,
        names: Any,
        conditions: Collection[int] | None = None,
        *,
        by: str | None = None,
        seeds: Collection[int] | None = None,
        window: WindowLike = None,
    ) -> pl.DataFrame:
        """Apply `market.metrics` to the logs of `conditions`, by default in the study's window."""
        names = [
            self._custom_metrics.get(name, name) if isinstance(name, str) else name
            for name in normalize_metric_list(names)
        ]
        frames = []
        for run, log in self.result.iter_logs(conditions, seeds):
            rows = metrics(log, names, by=by, window=window or self.design.window)
            frames.append(add_run_columns(rows, condition=run.condition, seed=run.seed))
        return pl.concat(frames)

    def add_metrics(self, names: Any) -> Self:
        """Return an analysis that also has the metrics `names`, computed from the saved logs."""
        names = [
            name
            for name in normalize_metric_list(names)
            if not (isinstance(name, str) and name in self.metric_info)
        ]
        requested = resolve_metrics(self.get_first_log(), names) if names else []
        added = {metric.name: metric for metric in requested if metric.name not in self.metric_info}
        if not added:
            return self
        values = self.compute_metrics(added.values())
        metric_info = {name: MetricInfo.from_metric(metric) for name, metric in added.items()}
        result = attrs.evolve(
            self.result,
            design=attrs.evolve(self.design, metric_info=self.metric_info | metric_info),
            values=pl.concat([self.result.values, values.select(self.result.values.columns)]),
        )
        return type(self)(result, {**self._custom_metrics, **added}, self.trials)

    @cached_property
    def _run_values(self) -> dict[tuple[str, str], Floats]:
        return self.aggregate_runs(self.result.values)

    @cached_property
    def _nonnegative_metrics(self) -> list[str]:
        """Built-in metrics only. A custom taste or rating scale can make even those negative."""
        negative_metrics = self.result.values.filter(pl.col("value") < 0)["metric"].unique()
        return sorted(BUILTIN_METRICS.keys() - {*SIGNED_METRICS, *negative_metrics})

    @cached_property
    def _baselines(self) -> dict[int, tuple[int, str]]:
        """The index and the label of each compared condition's baseline."""
        return {
            index: next(iter(group.items())) for group in self.groups.values() for index in group
        }

    def _summarize_condition(self, index: int, metric: str, segment: str) -> dict[str, Any]:
        values = self.get_run_values(metric, segment)
        row: dict[str, Any] = {
            "condition": index,
            "metric": metric,
            "segment": segment,
            "seeds": np.count_nonzero(~np.isnan(values[index])),
            **self.estimate_mean(index, metric, segment).under("mean"),
        }
        if index in self._baselines:
            baseline, row["baseline"] = self._baselines[index]
            row["verdict"] = "baseline"
            if index != baseline:
                paired = PairedDifference(values[index], values[baseline], self.comparison_count)
                row |= paired.absolute.under("difference") | paired.relative.under("change")
                if self.draws:
                    row.update(zip(_DRAW_COLUMNS, predict_draw(paired.differences), strict=False))
                lower_is_better = self.metric_info[metric].lower_is_better
                row["verdict"] = classify_difference(paired.absolute, lower_is_better).value
            if index in self.withheld_conditions:
                row["verdict"] = WITHHELD_VERDICT
            if index in self.result.failed_conditions:
                row["verdict"] = "failed"
        if index in self.no_slate_conditions:
            gains = values[index] - values[self.no_slate_conditions[index]]
            row |= estimate(gains, len(self.no_slate_conditions)).under("over_none")
        return row
