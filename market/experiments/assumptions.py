"""The assumptions on which a result rests: the keys of a scenario's `[sensitivity]` table."""

from collections.abc import Collection
from enum import Enum, auto
from typing import Any, TypeGuard

import attrs

from market.config.schema import Scenario
from market.config.serialization import get_object_parameters, list_choice_tables
from market.experiments.result import ExperimentMetadata
from market.fitting.uncertain_keys import UNCERTAIN_KEYS

MONEY_TOTALS = ("revenue", "margin", "credited_revenue", "caused_revenue")
UNSET_LABEL = "default"  # the value of a key that the scenario leaves unset
# Keys that affect a fitted market only under a dynamic, or else only under this objective.
_DYNAMIC_KEYS = {
    "consumers.choice.substitution": None,
    "consumers.choice.price_sensitivity": None,
    "items.margin": "margin",
}


@attrs.frozen
class Assumption:
    """An uncertain key. Exactly one of `error`, `bounds` and `choices` gives its distribution.

    Attributes:
        key: The dotted key.
        stated: Its value in the scenario, or None if the scenario leaves it unset.
        error: The standard deviation of a normal distribution around `stated`.
        bounds: The least and the greatest value of a uniform distribution.
        choices: Equally probable values, of which the first is `stated`.
    """

    key: str
    stated: Any
    error: float | None = None
    bounds: tuple[float, float] | None = None
    choices: tuple[Any, ...] = ()

    @classmethod
    def from_table(cls, scenario: dict[str, Any], key: str) -> "Assumption":
        """Interpret the entry `key` of `[sensitivity]`, in a scenario that is given as a table."""
        stated: Any = scenario
        for name in to_scenario_key(key).split("."):
            table = stated if isinstance(stated, dict) else get_object_parameters(stated)
            stated = table.get(name)
        entry = scenario["sensitivity"][key]
        if isinstance(entry, dict):
            return cls(key, stated, error=entry["error"])
        values = list(entry) if stated is None else [stated, *entry]
        if values and all(map(is_number, values)) and min(values) < max(values):
            return cls(key, stated, bounds=(min(values), max(values)))
        choices = [stated]
        for value in entry:
            if value not in choices:
                choices.append(value)
        return cls(key, stated, choices=tuple(choices))

    @property
    def meaning(self) -> str:
        """A description of the key, if `fit` writes it."""
        return UNCERTAIN_KEYS[self.key].meaning if self.key in UNCERTAIN_KEYS else ""


class RevenueBias(Enum):
    """A property of the choice model under which showing expensive items raises revenue."""

    FORCED_CHOICE_AND_ZERO_ELASTICITY = auto()
    FORCED_CHOICE = auto()
    ZERO_ELASTICITY = auto()


@attrs.frozen
class MoneyAssumptions:
    """What qualifies a result about money.

    Attributes:
        revenue_bias: Why expensive items inflate revenue in this market, or None if they do not.
        assumptions: The uncertain keys that can affect the result.
        lift: The `strategy` and `share` to which the slate's strength was calibrated, if any.
        is_margin_assumed: Whether the objective is margin, of which the history has no data.
    """

    revenue_bias: RevenueBias | None
    assumptions: list[Assumption]
    lift: dict[str, Any] | None
    is_margin_assumed: bool


def find_money_assumptions(metadata: ExperimentMetadata, objective: str) -> MoneyAssumptions | None:
    """Return what qualifies a result on `objective`, or None if that is not an amount of money."""
    if objective not in MONEY_TOTALS:
        return None
    has_assumed_margins = metadata.fit is not None and not metadata.real_margins
    return MoneyAssumptions(
        revenue_bias=_find_revenue_bias(metadata),
        assumptions=list_assumptions(metadata, objective),
        lift=(metadata.fit or {}).get("lift"),
        is_margin_assumed=has_assumed_margins and objective == "margin",
    )


def list_assumptions(
    metadata: ExperimentMetadata, objective: str, varied_keys: Collection[str] = ()
) -> list[Assumption]:
    """List the keys of `[sensitivity]` that can affect `objective`, apart from `varied_keys`."""
    scenario = metadata.scenario
    varies_dynamics = any(is_overlapping(key, "dynamics") for key in varied_keys)
    is_static = metadata.fit is not None and not (scenario["dynamics"] or varies_dynamics)
    keys = list(scenario.get("sensitivity", {}))
    if not any(
        name in scenario.get("site", {})
        or any(is_overlapping(key, f"site.{name}") for key in varied_keys)
        for name in ("product", "cart")
    ):
        keys = [key for key in keys if key != "consumers.choice.complementarity"]
    assumptions = [Assumption.from_table(scenario, key) for key in keys]
    return [
        assumption
        for assumption in assumptions
        if not any(is_overlapping(assumption.key, key) for key in varied_keys)
        and (not is_static or _DYNAMIC_KEYS.get(assumption.key, objective) == objective)
    ]


def to_scenario_key(key: str) -> str:
    """Return a dotted key's path in the scenario: `mf.factors` is `strategies.mf.factors`."""
    return key if key.partition(".")[0] in attrs.fields_dict(Scenario) else f"strategies.{key}"


def is_overlapping(key: str, other_key: str) -> bool:
    """Return whether one dotted key contains the other. A `kind` stands for its whole table."""
    paths = (to_scenario_key(name).removesuffix(".kind").split(".") for name in (key, other_key))
    return all(name == other_name for name, other_name in zip(*paths, strict=False))


def is_number(value: Any) -> TypeGuard[float]:
    """Return whether `value` is an int or a float, and not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _find_revenue_bias(metadata: ExperimentMetadata) -> RevenueBias | None:
    choices = list_choice_tables(metadata.scenario)
    forced_choices = [
        choice
        for choice in choices
        if choice["kind"] in ("first", "weighted")
        or (choice["kind"] == "logit" and choice.get("forced"))
    ]
    if forced_choices:
        is_sensitive = all(choice.get("price_sensitivity") for choice in forced_choices)
        return (
            RevenueBias.FORCED_CHOICE
            if is_sensitive
            else RevenueBias.FORCED_CHOICE_AND_ZERO_ELASTICITY
        )
    if metadata.fit is None and any(choice.get("price_sensitivity") == 0 for choice in choices):
        return RevenueBias.ZERO_ELASTICITY
    return None
