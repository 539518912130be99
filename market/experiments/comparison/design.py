"""What a study records about its conditions, and how users refer to them."""

from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import Any, ClassVar, Self

import attrs
import polars as pl

from market.experiments.storage import STUDY_FILE
from market.measures.aggregation import WindowLike
from market.measures.base import Metric
from strategies._utils.errors import InputError, make_unknown_name_error

NO_SLATE_STRATEGY = "none"
NO_SLATE_LABEL = "no slate"  # of the reference, in words and wherever the user also names `none`

# A varied key with one of these names gets a column named `{key}`.
_RESERVED_COLUMNS = {
    *("condition", "strategy", "family", "market", "seed", "step", "segment", "metric", "value"),
    *("mean", "low", "high", "seeds", "difference", "verdict", "baseline", "change"),
    *("cell", "folder", "error", "gain", "probability_best"),
}


class Role(Enum):
    """Why a condition is in a study."""

    CANDIDATE = auto()  # a strategy that the user compares
    NO_SLATE_CANDIDATE = auto()  # the user's `none`; product pages keep any strategy of their own
    REFERENCE = auto()  # no slate on any page, added to measure gains over showing nothing


@attrs.frozen
class Condition:
    """One strategy in one market.

    Attributes:
        strategy: The strategy's label, with any varied values filled in.
        family: The strategy as the user gave it.
        market: The varied scenario keys and their values, as text.
        values: The value of each varied key that applies.
        is_reference: Whether its role is `Role.REFERENCE`.
        spec: The strategy's spec. A study of format 1 or 2 has only its label.
        trial: In a study of format 1 or 2, the sensitivity trial that it belongs to, if any.
    """

    strategy: str
    family: str
    market: str = ""
    values: dict[str, Any] = attrs.field(factory=dict)
    is_reference: bool = False
    spec: str = attrs.Factory(lambda self: self.strategy, takes_self=True)
    trial: str | None = None

    @property
    def role(self) -> Role:
        if self.is_reference:
            return Role.REFERENCE
        return Role.NO_SLATE_CANDIDATE if self.spec == NO_SLATE_STRATEGY else Role.CANDIDATE


@attrs.frozen
class MetricInfo:
    """How to interpret a metric. It is saved, so that a study opens without the metric's code."""

    description: str
    running: bool
    lower_is_better: bool

    @classmethod
    def from_metric(cls, metric: Metric) -> Self:
        return cls(metric.description, metric.running, metric.lower_is_better)


@attrs.frozen(kw_only=True)
class ComparisonDesign:
    """The design of a study.

    Attributes:
        objective: The name of the metric that decides the winner.
        conditions: The conditions. A condition's index identifies it in the result's values.
        metric_info: How to interpret each measured metric, by name.
        window: The steps that were measured, or None for all.
        draws: For each key of `[sensitivity]` that was drawn, its value or label on each seed.
    """

    definition_file: ClassVar[str] = STUDY_FILE

    objective: str
    conditions: list[Condition]
    metric_info: dict[str, MetricInfo]
    window: WindowLike
    draws: dict[str, list[Any]] = attrs.field(factory=dict)

    @property
    def labels(self) -> list[str]:
        return [
            ", ".join(filter(None, [condition.strategy, condition.market]))
            for condition in self.conditions
        ]

    @property
    def varied_keys(self) -> list[str]:
        return list(dict.fromkeys(key for condition in self.conditions for key in condition.values))

    def find_condition(self, strategy: str, where: Mapping[str, Any] | None) -> int:
        """Return the index of the one condition with this label or family and these values."""
        conditions = dict(enumerate(self.conditions))
        indices = [index for index in conditions if conditions[index].strategy == strategy]
        indices = indices or [index for index in conditions if conditions[index].family == strategy]
        if not indices:
            labels = {condition.strategy for condition in conditions.values()}
            raise make_unknown_name_error("strategy in this study:", strategy, labels)
        for key, value in (where or {}).items():
            indices = [index for index in indices if conditions[index].values.get(key) == value]
        if len(indices) != 1:
            raise InputError(
                f"{len(indices)} variants of {strategy} match where={where!r}; "
                f"pick one by the keys {self.varied_keys}"
            )
        return indices[0]

    def label_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Replace the column `condition` by `strategy` and the varied keys."""
        labels = self.tabulate_conditions(rows.columns)
        return labels.join(rows, "condition", maintain_order="right").drop("condition")

    def tabulate_conditions(self, other_columns: Collection[str]) -> pl.DataFrame:
        """Return each `condition` with its `strategy` and its varied keys.

        Args:
            other_columns: The names that the column of a varied key must not have.
        """
        columns = {
            "condition": pl.Series(range(len(self.conditions))),
            "strategy": pl.Series([condition.strategy for condition in self.conditions]),
        }
        for key in self.varied_keys:
            values = [condition.values.get(key) for condition in self.conditions]
            types = set(map(type, values))
            dtype = pl.String if str in types else pl.Float64 if float in types else pl.Int64
            name = f"{{{key}}}" if key in {*_RESERVED_COLUMNS, *other_columns} else key
            columns[name] = pl.Series(values, dtype=dtype, strict=False)
        return pl.DataFrame(columns)
