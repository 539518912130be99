"""A study as users see it: by strategy and varied values, with no condition indices."""

from functools import cached_property
from pathlib import Path
from typing import Any, Self

import attrs
import numpy as np
import polars as pl

from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.design import ComparisonDesign
from market.experiments.comparison.findings import build_findings
from market.experiments.comparison.verdict import format_headlines, format_qualifications
from market.experiments.result import Experiment, ExperimentResult
from market.experiments.storage import load_result, make_corruption_error
from market.log.reader import Log
from market.log.schema import ALL_SEGMENTS
from market.measures.aggregation import Window, WindowLike
from strategies._utils.arrays import Floats
from strategies._utils.errors import InputError, make_unknown_name_error
from strategies._utils.plugins import is_code_reference


class Study(Experiment[ComparisonDesign]):
    """The result of `compare`.

    Attributes:
        objective: The name of the metric that decides the winner.
        keys: The varied keys.
        window: The steps that `compare` was asked to measure, or None for all.
        trials: In a study that 0.1.0 or 0.2.0 saved, each sensitivity trial as a study, by name.
    """

    def __init__(self, analysis: StudyAnalysis) -> None:
        super().__init__(analysis.result)
        self._analysis = analysis
        self._design = analysis.design
        self.objective: str = analysis.objective
        self.keys: list[str] = analysis.design.varied_keys
        self.window: WindowLike = analysis.design.window
        self.trials: dict[str, Study] = {
            name: Study(trial) for name, trial in analysis.trials.items()
        }

    @classmethod
    def of_log(cls, log: Log, names: Any = None) -> Self:
        """Make a study of one run, with the metrics `names`."""
        return cls(StudyAnalysis.from_log(log, names))

    @cached_property
    def verdict(self) -> str:
        """The answer in words, with one paragraph on each line."""
        findings = build_findings(self._analysis)
        headlines = format_headlines(self._analysis, findings)
        return "\n".join(headlines + format_qualifications(self._analysis, findings))

    @property
    def steps(self) -> Window:
        """The first and the last step that were measured."""
        return self._analysis.steps

    @cached_property
    def summary(self) -> pl.DataFrame:
        """Means and paired differences, with a row per strategy, market, metric and segment."""
        return self._design.label_rows(self._analysis.summary)

    @property
    def assumptions(self) -> pl.DataFrame:
        """What each seed drew: the column `seed`, and one for each drawn key of `[sensitivity]`."""
        return pl.DataFrame({"seed": self.seeds} | self._design.draws, strict=False)

    @property
    def costs(self) -> pl.DataFrame:
        """The median `cpu_seconds` of making one run's slates, by `strategy` and varied keys."""
        return self._design.label_rows(self._analysis.costs)

    @property
    def results(self) -> pl.DataFrame:
        """Every value: `strategy`, the varied keys, `seed, step, segment, metric, value`."""
        rows = self._result.values.select("seed", pl.exclude("seed"))
        return self._design.label_rows(rows)

    @property
    def curves(self) -> pl.DataFrame:
        """`results` averaged over seeds, as `mean` with a 95% interval from `low` to `high`."""
        bands = self._analysis.estimate_bands(self._result.values, ["condition", "step", "segment"])
        return self._design.label_rows(bands)

    def by_step(
        self,
        strategy: str,
        metric: str | None = None,
        *,
        segment: str = ALL_SEGMENTS,
        where: dict[str, Any] | None = None,
    ) -> Floats:
        """Return a metric's values, shape `(n_seeds, n_steps)`, with NaN for a failed run.

        Args:
            strategy: A strategy's label.
            metric: A measured metric's name. By default, the objective.
            segment: A segment's name. By default, all consumers.
            where: Varied values that select one variant or market.
        """
        condition = self._design.find_condition(strategy, where)
        rows = self._select_rows(condition, metric or self.objective, segment)
        values = np.full((len(self.seeds), rows["step"].n_unique()), np.nan)
        for (seed,), run_rows in rows.group_by("seed"):
            values[self.seeds.index(seed)] = run_rows["value"].to_numpy()
        return values

    def per_seed(
        self,
        strategy: str,
        metric: str | None = None,
        *,
        steps: WindowLike = None,
        segment: str = ALL_SEGMENTS,
        where: dict[str, Any] | None = None,
    ) -> Floats:
        """Return one value per run, shape `(n_seeds,)`. Subtract two for a paired comparison.

        A run's value is its mean over `steps`, or a running metric's last value. `steps` is a
        first and a last step, by default the study's. The other arguments are those of `by_step`.
        """
        condition = self._design.find_condition(strategy, where)
        metric = metric or self.objective
        rows = self._select_rows(condition, metric, segment)
        if steps is not None and len(rows):
            if self.window or self._design.metric_info[metric].running:
                # The saved values lack some steps, or accumulate from another first step.
                rows = self._analysis.compute_metrics(metric, [condition], window=steps)
                rows = rows.filter(segment=segment)
            else:
                rows = rows.filter(Window.from_bounds(steps, rows["step"][-1]).predicate)
        if rows.is_empty():
            return np.full(len(self.seeds), np.nan)
        return np.array(self._analysis.aggregate_runs(rows)[metric, segment][condition])

    def log(
        self, strategy: str, seed: int | None = None, where: dict[str, Any] | None = None
    ) -> Log:
        """Open the log of one run, by default that of the first seed that succeeded."""
        condition = self._design.find_condition(strategy, where)
        for _, log in self._result.iter_logs([condition], None if seed is None else [seed]):
            return log
        suffix = "" if seed is None else f" with seed {seed}"
        raise InputError(f"{strategy} has no finished run{suffix}")

    def scan(self, table: str) -> pl.LazyFrame:
        """Scan a table of every run's log lazily, after `strategy`, the varied keys and `seed`.

        A table's own column `strategy` becomes `serving_strategy`. Failed runs have no rows.
        """
        frames = []
        for run, log in self._result.iter_logs():
            rows = log.scan(table).rename({"strategy": "serving_strategy"}, strict=False)
            labels = self._design.tabulate_conditions(rows.collect_schema()).drop("condition")
            constants = [
                pl.lit(column[run.condition], column.dtype).alias(column.name) for column in labels
            ]
            frames.append(
                rows.select(*constants, pl.lit(run.seed, pl.Int64).alias("seed"), pl.all())
            )
        rows = pl.concat(frames, how="diagonal_relaxed")
        if directory := self._result.temporary_directory:
            # The query plan holds this function, and so keeps the files after `self` is collected.
            return rows.map_batches(
                lambda batch, _=directory: batch,  # type: ignore[misc]
                predicate_pushdown=True,
                projection_pushdown=True,
                slice_pushdown=True,
                streamable=True,
            )
        return rows

    def metrics(
        self, names: Any = None, *, by: str | None = None, window: WindowLike = None
    ) -> pl.DataFrame:
        """Apply `market.metrics` to the saved log of every run, and return one table."""
        rows = self._analysis.compute_metrics(names, by=by, window=window)
        return self._design.label_rows(rows)

    def with_metrics(self, names: Any) -> Self:
        """Return a study that also has the metrics `names`, computed from the saved logs."""
        return type(self)(self._analysis.add_metrics(names))

    def _select_rows(self, condition: int, metric: str, segment: str) -> pl.DataFrame:
        values = self._result.values
        for column, name in ("metric", metric), ("segment", segment):
            if name not in values[column]:
                known_names = values[column].unique()
                raise make_unknown_name_error(f"{column} in this study:", name, known_names)
        return values.filter(condition=condition, metric=metric, segment=segment)


def read_study(folder: Study | str | Path) -> Study:
    """Open the study that `compare` saved in `folder`."""
    if isinstance(folder, Study):
        return folder
    result = load_result(folder, ComparisonDesign)
    # Charts look these names up as metrics, and a saved study must never make them import code.
    measured = result.design.metric_info.keys()
    named = {result.design.objective, *result.metadata.requested_metrics}
    has_all_draws = all(len(draws) == len(result.seeds) for draws in result.design.draws.values())
    if any(map(is_code_reference, measured)) or not (named <= measured and has_all_draws):
        raise make_corruption_error(folder)
    names = dict.fromkeys(condition.trial for condition in result.design.conditions)
    trials = {name: StudyAnalysis(_select_trial(result, name), {}) for name in names if name}
    return Study(StudyAnalysis(_select_trial(result, None), custom_metrics={}, trials=trials))


def get_analysis(study: Study) -> StudyAnalysis:
    """Return the analysis behind a study. A method would be part of the public API."""
    return study._analysis


def _select_trial(
    result: ExperimentResult[ComparisonDesign], trial: str | None
) -> ExperimentResult[ComparisonDesign]:
    """Return one trial of a study of format 1 or 2, or for None the conditions outside trials."""
    conditions = result.design.conditions
    selected = [index for index, condition in enumerate(conditions) if condition.trial == trial]
    new_indices = {index: new_index for new_index, index in enumerate(selected)}
    values = result.values.filter(pl.col("condition").is_in(selected))
    metadata = result.metadata
    if trial:  # the stated values and the offline scores are not the trial's
        scenario: dict[str, Any] = metadata.scenario | {"sensitivity": {}}
        metadata = attrs.evolve(metadata, scenario=scenario, offline_scores=[])
    return attrs.evolve(
        result,
        design=attrs.evolve(result.design, conditions=[conditions[index] for index in selected]),
        runs=[
            attrs.evolve(run, condition=new_indices[run.condition])
            for run in result.runs
            if run.condition in new_indices
        ],
        values=values.with_columns(pl.col("condition").replace(new_indices)),
        metadata=metadata,
    )
