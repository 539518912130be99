"""The trials of a search. They can be read without Optuna."""

from enum import StrEnum

import attrs

from market.experiments.tuning.space import ParameterRange, Setting


class TrialState(StrEnum):
    """How a trial ended. The values appear in `Tuning.trials`."""

    COMPLETE = "complete"
    PRUNED = "pruned"
    NO_VALUE = "no value"  # a run failed, or the slates were mostly fallback


@attrs.define
class Trial:
    """One setting and its evaluation.

    Attributes:
        number: Its index in the search.
        setting: The parameters' values.
        means: The objective's mean over the first `n` search seeds, by `n` in ascending order.
        state: How it ended.
    """

    number: int
    setting: Setting
    means: dict[int, float] = attrs.field(factory=dict)
    state: TrialState = TrialState.COMPLETE

    @property
    def seed_count(self) -> int:
        """The number of search seeds that it ran on."""
        return max(self.means)

    @property
    def mean(self) -> float:
        """The mean over all of those seeds, or NaN."""
        return self.means[self.seed_count]


@attrs.frozen(kw_only=True)
class SearchRecord:
    """What is saved of a search, beside its table of trials.

    Attributes:
        strategy: The spec of the untuned strategy.
        ranges: The parameters that were tuned.
        seeds: The seeds of a complete trial.
        best_trial: The number of the complete trial with the best mean.
        failures: A message for each failed run.
    """

    strategy: str
    ranges: list[ParameterRange]
    seeds: list[int]
    best_trial: int
    failures: list[str]
