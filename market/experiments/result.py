"""The result type that all experiments share."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import attrs
import numpy as np
import polars as pl

from market.config.schema import Site
from market.config.serialization import read_site
from market.fitting.check import FitCheck
from market.log.reader import Log, read_log
from market.log.schema import Manifest
from strategies._utils.arrays import Floats


class Design(Protocol):
    """What one kind of experiment records about its conditions. It is an attrs class."""

    definition_file: ClassVar[str]  # the file in which it is saved

    @property
    def labels(self) -> list[str]:
        """The name of each condition in messages."""


DesignT = TypeVar("DesignT", bound=Design)


@attrs.frozen
class RunRecord:
    """One run of an experiment.

    Attributes:
        condition: The index of its condition.
        seed: Its seed.
        directory: The path of its log, relative to the experiment's directory.
        error: Why it failed, or None.
        cpu_seconds: The CPU time of making its slates. None if it failed, or in format 1 or 2.
    """

    condition: int
    seed: int
    directory: str
    error: str | None
    cpu_seconds: float | None = None


@attrs.frozen
class OfflineScore:
    """A strategy's nDCG on the real history of a fitted market, or the reason why it has none."""

    condition: int
    strategy: str
    ndcg: float | None
    reason: str | None


@attrs.frozen(slots=False, kw_only=True)
class ExperimentMetadata:
    """What an experiment records about its market.

    Attributes:
        scenario: The scenario as a table, with all defaults filled in.
        versions: The versions of Python and the libraries.
        scenario_file: What identifies the scenario's file, for choosing a default directory.
        source: The scenario file of a fitted market.
        fit: `FitCheck.to_dict()` of a fitted market.
        real_margins: Whether a fitted market's margins come from its history.
        requested_metrics: The metrics that the user named, with the objective.
        offline_scores: The strategies' offline scores in a fitted market.
    """

    scenario: dict[str, Any]
    versions: dict[str, str]
    scenario_file: str | None = None
    source: str | None = None
    fit: dict[str, Any] | None = None
    real_margins: bool = False
    requested_metrics: list[str] = attrs.field(factory=list)
    offline_scores: list[OfflineScore] = attrs.field(factory=list)

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        return cls(
            scenario=manifest.scenario,
            versions=manifest.versions,
            source=manifest.details.get("source"),
            fit=manifest.details.get("fit"),
            real_margins=manifest.details.get("real_margins", False),
        )

    @cached_property
    def site(self) -> Site:
        return read_site(self.scenario)

    @cached_property
    def fit_check(self) -> FitCheck | None:
        return None if self.fit is None else FitCheck.from_dict(self.fit)


@attrs.frozen(eq=False, slots=False, kw_only=True, repr=False)
class ExperimentResult(Generic[DesignT]):
    """The runs of an experiment and their measured values, before any analysis.

    Attributes:
        name: The scenario's name.
        design: The conditions, and whatever else this kind of experiment needs for its analysis.
        seeds: The seeds on which every condition ran.
        runs: A record for each condition and seed.
        values: The columns `condition` and `seed`, and the measurements of each successful run.
        metadata: The market that was run.
        directory: Where the logs are, or None if they were not kept.
        reused_count: The number of runs that were found in `directory` and not repeated.
        temporary_directory: Owns `directory` if the user named none, and deletes it once `self`
            and every log that it opened have been collected.
        single_log: The log of a single run that is presented as an experiment.
    """

    name: str
    design: DesignT
    seeds: list[int]
    runs: list[RunRecord]
    values: pl.DataFrame
    metadata: ExperimentMetadata
    directory: Path | None = None
    reused_count: int = 0
    temporary_directory: TemporaryDirectory[str] | None = None
    single_log: Log | None = None

    @property
    def failures(self) -> list[str]:
        """A message for each failed run."""
        labels = self.design.labels
        failed_runs = (run for run in self.runs if run.error)
        return [f"{labels[run.condition]}, seed {run.seed}: {run.error}" for run in failed_runs]

    @cached_property
    def failed_conditions(self) -> set[int]:
        """The conditions whose runs all failed."""
        succeeded = {run.condition for run in self.runs if not run.error}
        return {run.condition for run in self.runs} - succeeded

    def pivot_by_seed(self, rows: pl.DataFrame, column: str) -> Floats:
        """Arrange one column of `rows`, which hold at most one row per `condition` and `seed`.

        Returns:
            An array of shape `(n_conditions, n_seeds)`, with NaN where there is no value.
        """
        table = np.full((len(self.design.labels), len(self.seeds)), np.nan)
        seed_indices = list(map(self.seeds.index, rows["seed"]))
        table[rows["condition"].to_list(), seed_indices] = rows[column].cast(pl.Float64).to_numpy()
        return table

    def iter_logs(
        self, conditions: Collection[int] | None = None, seeds: Collection[int] | None = None
    ) -> Iterator[tuple[RunRecord, Log]]:
        """Open the log of each successful run of `conditions` on `seeds`, by default all."""
        for run in self.runs:
            is_selected = conditions is None or run.condition in conditions
            if is_selected and run.seed in (seeds or self.seeds) and not run.error:
                log = self.single_log or read_log(Path(self.directory or "", run.directory))
                if self.temporary_directory:  # a finalizer holds its arguments while `log` lives
                    weakref.finalize(log, lambda _: None, self.temporary_directory)
                yield run, log


class Experiment(ABC, Generic[DesignT]):
    """The public members that a study, an A/B test and an off-policy study share.

    Attributes:
        name: The scenario's name.
        seeds: The seeds on which every condition ran.
        folder: Where the results are saved.
        reused: The number of runs that were reused from `folder`.
        failures: A message for each failed run.
    """

    def __init__(self, result: ExperimentResult[DesignT]) -> None:
        self._result = result
        self.name: str = result.name
        self.seeds: list[int] = result.seeds
        self.folder: Path | None = result.directory
        self.reused: int = result.reused_count
        self.failures: list[str] = result.failures

    @property
    @abstractmethod
    def summary(self) -> pl.DataFrame:
        """The table that is saved as `summary.csv`."""

    @property
    @abstractmethod
    def verdict(self) -> str:
        """The answer in words, with one paragraph on each line."""

    def __repr__(self) -> str:
        heading = f"{type(self).__name__} of {self.name}, {len(self._result.runs)} runs"
        return f"<{heading}>\n{self.verdict}"


def get_result(experiment: Experiment[DesignT]) -> ExperimentResult[DesignT]:
    """Return the result behind a public object. A method would be part of the public API."""
    return experiment._result


def add_run_columns(rows: pl.DataFrame, **keys: int) -> pl.DataFrame:
    """Return one run's `rows`, preceded by a constant column for each of `keys`."""
    return rows.select(*(pl.lit(key, pl.Int64).alias(name) for name, key in keys.items()), pl.all())
