"""The result of tuning, and its files."""

from pathlib import Path
from typing import Any

import cattrs
import polars as pl

from market.experiments.comparison.study import Study, get_analysis, read_study
from market.experiments.storage import TUNING_FILE, make_corruption_error, open_files, save_files
from market.experiments.tuning.trials import SearchRecord
from market.experiments.tuning.verdict import (
    TUNED_LABEL,
    compute_gain,
    format_headlines,
    format_remarks,
)
from market.statistics import Estimate, Significance, classify_difference

HELD_OUT_DIRECTORY = "held-out"


class Tuning:
    """The result of `tune_strategy`.

    Attributes:
        spec: The best trial's spec. Adopt it only if `is_better`.
        parameters: Its tuned values, by dotted key.
        gain: Its difference from the untuned strategy on the held-out seeds, with a 95% interval.
        is_better: Whether that whole interval is an improvement.
        study: The comparison of `untuned` and `tuned` on the held-out seeds.
        trials: Each `trial`, with its `spec`, parameters and `state`, its `mean` over the `seeds`
            that it reached, and its `first_mean` over those that all trials share.
        search_seeds: The seeds of the search.
        folder: Where it is saved, or None.
        reused: The number of runs that were reused from `folder`.
        failures: A message for each failed run.
    """

    def __init__(
        self,
        search: SearchRecord,
        trials: pl.DataFrame,
        study: Study,
        directory: Path | None,
        reused_count: int = 0,
    ) -> None:
        self._search = search
        analysis = get_analysis(study)
        best_trial = trials.row(by_predicate=pl.col("trial") == search.best_trial, named=True)
        self.spec: str = best_trial["spec"]
        self.parameters: dict[str, Any] = {
            entry.key: best_trial[entry.key] for entry in search.ranges
        }
        self.gain: Estimate = compute_gain(analysis).absolute
        significance = classify_difference(self.gain, analysis.lower_is_better)
        self.is_better: bool = significance is Significance.BETTER
        self.study: Study = study
        self.trials: pl.DataFrame = trials
        self.search_seeds: list[int] = search.seeds
        self.folder: Path | None = directory
        self.reused: int = reused_count
        self.failures: list[str] = search.failures + study.failures

    @property
    def verdict(self) -> str:
        """The answer in words, with one paragraph on each line."""
        analysis = get_analysis(self.study)
        headlines = format_headlines(analysis, self._search, self.spec)
        return "\n".join(headlines + format_remarks(analysis, self._search, self.trials))

    def __repr__(self) -> str:
        return f"<Tuning of {self._search.strategy}, {len(self.trials)} trials>\n{self.verdict}"


def get_search(tuning: Tuning) -> SearchRecord:
    """Return the record behind a tuning. A method would be part of the public API."""
    return tuning._search


def save_tuning(tuning: Tuning, directory: Path) -> None:
    """Save the search in `directory`, beside its held-out study. The summary is that study's."""
    definition = cattrs.unstructure(get_search(tuning))
    # `choose_default_directory` reads this, as it does a study's.
    scenario_file = get_analysis(tuning.study).result.metadata.scenario_file
    definition["details"] = {"scenario_file": scenario_file}
    save_files(directory, TUNING_FILE, definition, tuning.trials, tuning.study.summary)


def read_tuning(folder: str | Path) -> Tuning:
    """Open the tuning that `tune_strategy` saved in `folder`."""
    directory = Path(folder)
    with open_files(directory, TUNING_FILE) as (definition, trials):
        search = cattrs.structure(definition, SearchRecord)
        study = read_study(directory / HELD_OUT_DIRECTORY)
        design = get_analysis(study).design
        tested_spec = design.conditions[design.find_condition(TUNED_LABEL, None)].spec
        # A repeated command can be interrupted between saving its study and its search.
        if trials.filter(trial=search.best_trial)["spec"].to_list() != [tested_spec]:
            raise make_corruption_error(folder)
        return Tuning(search, trials, study, directory.absolute())
