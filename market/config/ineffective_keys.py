"""The rejection of scenario keys that are set, but that another key's value makes ineffective."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from market.config.loading import get_scenario_label
from market.config.schema import Scenario
from market.config.serialization import KIND_BY_CLASS, to_table
from market.model.choice.basic import FirstChoice, WeightedChoice
from market.model.choice.clicks import ClickChoice
from market.model.choice.logit import LogitChoice
from market.model.dynamics.intent import Intent
from market.model.dynamics.lifecycle import Churn
from market.model.dynamics.preferences import Boredom
from market.model.dynamics.season import Season
from market.model.preferences.category import CategoryTaste
from market.model.preferences.vector import VectorTaste
from strategies._utils.errors import InputError


class _Unread(NamedTuple):
    """Some fields of one table that a run does not read, and what they would need."""

    prefix: str
    table: Any
    fields: Sequence[str]
    requirement: str


def reject_ineffective_keys(scenarios: Sequence[Scenario]) -> None:
    """Raise `InputError` if a key differs from its default, and affects none of `scenarios`.

    A study passes all its markets together, so that it can vary the key that enables another.
    """
    findings = [find_ineffective_keys(scenario) for scenario in scenarios]
    for key in findings[0]:
        messages = [finding.get(key) for finding in findings]
        if None not in messages and any(messages):
            raise InputError(f"{get_scenario_label(scenarios[0])}: {next(filter(None, messages))}")


def find_ineffective_keys(scenario: Scenario) -> dict[str, str]:
    """Return an error message for each ineffective key, which is empty if it has its default."""
    messages = {}
    for unread in _iter_unread_fields(scenario):
        for name in unread.fields:
            key = f"{unread.prefix}.{name}"
            value = getattr(unread.table, name)
            default = attrs.fields_dict(type(unread.table))[name].default
            messages[key] = ""
            # A key with a sensitivity range is an assumption that applies only where it is read.
            if value != default and key not in scenario.sensitivity:
                messages[key] = (
                    f"{key} is {to_table(value)!r}, but it has no effect without "
                    f"{unread.requirement}; set it to its default, {to_table(default)!r}"
                )
    return messages


def _iter_unread_fields(scenario: Scenario) -> Iterator[_Unread]:
    if not scenario.has_prices:
        fields = ["price_spread", "margin", "margin_spread"]
        yield _Unread("items", scenario.items, fields, "items.price")
    site = scenario.site
    if len(site.arms) < 2:
        yield _Unread("site", site, ["history"], "two or more site.arms")
    if site.history != "separate":
        yield _Unread("site", site, ["separate_from"], 'site.history = "separate"')
    if isinstance(scenario.taste, VectorTaste):
        yield from _iter_unread_taste_fields(scenario.taste)
    if scenario.fitted and not scenario.fitted.parameters.selection:
        requirement = "a new fit to a history of ratings"
        yield _Unread("taste", scenario.fitted, ["selection"], requirement)
    yield from _iter_unread_consumer_fields(scenario)
    yield from _iter_unread_dynamic_fields(scenario)


def _iter_unread_taste_fields(taste: VectorTaste) -> Iterator[_Unread]:
    fields_by_distribution = {
        "normal": ["normal_variance"],
        "two-peak": ["peak", "peak_variance", "peak_share"],
    }
    for distribution, fields in fields_by_distribution.items():
        if distribution not in (taste.preferences, taste.items):
            yield _Unread("taste", taste, fields, f'preferences or items = "{distribution}"')


def _iter_unread_consumer_fields(scenario: Scenario) -> Iterator[_Unread]:
    consumers = scenario.consumers
    for key, choice in scenario.choices.items():
        yield from _iter_unread_choice_fields(key, choice, scenario)
    if _is_purchase_certain(scenario):
        requirement = "a purchase_probability below 1"
        yield _Unread("consumers", consumers, ["browse_probability"], requirement)
    segments = [consumers.segments.get(name) for name in scenario.nonempty_segments]
    fields = ["purchase_probability", "browse_probability", "basket", "joins"]
    for name in [*fields, "prior_ratings", "prior_share"]:
        if all(getattr(segment, name, None) is not None for segment in segments):
            yield _Unread("consumers", consumers, [name], "a segment that does not override it")


def _iter_unread_choice_fields(prefix: str, choice: Any, scenario: Scenario) -> Iterator[_Unread]:
    has_later_pages = len(scenario.site.placements) > 1
    if type(choice) is LogitChoice and not (scenario.fitted and has_later_pages):
        requirement = "a fitted market with site.product or site.cart"
        yield _Unread(prefix, choice, ["complementarity"], requirement)
    if type(choice) is ClickChoice:
        if choice.examination == "cascade":
            yield _Unread(prefix, choice, ["position_bias"], 'examination = "position"')
        else:
            yield _Unread(prefix, choice, ["perseverance"], 'examination = "cascade"')
        if not has_later_pages:
            yield _Unread(prefix, choice, ["go_on"], "site.product or site.cart")
    elif type(choice) is LogitChoice and scenario.is_slate_forced(choice):
        fields = ["discovery", "displacement", "substitution", "selectivity", "browsing"]
        fields += ["conversion", "conversion_selectivity"]
        yield _Unread(prefix, choice, fields, "forced = false")
    elif type(choice) is LogitChoice and choice.conversion is None:
        yield _Unread(prefix, choice, ["conversion_selectivity"], f"{prefix}.conversion")


def _iter_unread_dynamic_fields(scenario: Scenario) -> Iterator[_Unread]:
    choice_types = {type(segment.choice) for segment in scenario.nonempty_segments.values()}
    for name, dynamic in scenario.dynamics.items():
        prefix = f"dynamics.{name}"
        if type(dynamic) is Season:
            if choice_types <= {FirstChoice, WeightedChoice}:
                yield _Unread(prefix, dynamic, ["appeal"], 'the choice "logit" or "clicks"')
            if min(dynamic.visits, default=0) >= 1 and _is_purchase_certain(scenario):
                yield _Unread(prefix, dynamic, ["visits"], "a purchase_probability below 1")
        elif type(dynamic) in (Boredom, Intent) and isinstance(scenario.taste, CategoryTaste):
            yield _Unread(prefix, dynamic, ["kinds"], "a taste that has no categories")
        elif type(dynamic) is Churn and not _can_interest_fall(scenario):
            yield _Unread(prefix, dynamic, ["recover"], "a slow above 0")


def _can_interest_fall(scenario: Scenario) -> bool:
    """Return whether a dynamic can lower the consumers' purchase probabilities."""
    return any(
        type(dynamic) not in KIND_BY_CLASS or (isinstance(dynamic, Churn) and dynamic.slow > 0)
        for dynamic in scenario.dynamics.values()
    )


def _is_purchase_certain(scenario: Scenario) -> bool:
    """Return whether every visit probability stays at 1, unless a single season lowers it."""
    season_count = sum(isinstance(dynamic, Season) for dynamic in scenario.dynamics.values())
    if scenario.fitted or season_count > 1 or _can_interest_fall(scenario):
        return False
    return all(segment.purchase_probability == 1 for segment in scenario.nonempty_segments.values())
