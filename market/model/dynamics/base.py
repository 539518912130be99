"""The interface of a dynamic, and the building blocks that the built-in dynamics share."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Protocol, runtime_checkable

import attrs
import numpy as np

from market.model.outcome import Outcome
from market.model.random_streams import Draws
from market.model.world import World
from strategies._utils.arrays import Bools, Ints
from strategies._utils.errors import InputError, make_unknown_name_error
from strategies._utils.validation import Count, Range, Weight, config_class
from strategies.memory import MemoryRequirements, RunSize

KindCount = Annotated[int, Range(1, 1000)]


@runtime_checkable
class Dynamic(Protocol):
    """A callable that changes the world after each step. Each run calls a separate copy.

    It may also have `start(world, draws)`, which is called once before step 1. Only there may it
    write `world.consumers.joined` and `world.items.launched`, or call `world.replace_preferences`.
    """

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        """Change `world`, given the step's `outcome` and a random stream for that step."""


class ReportsPreferenceChanges:
    """A mixin for a dynamic that calls `world.tastes_moved` for every taste that it changes.

    Without it, the engine assumes that every taste has changed, which is correct but slower.
    """

    reports_tastes = True


@config_class
class EventSchedule(ReportsPreferenceChanges):
    """The number of events in each step, for launches, retirements and arrivals.

    Attributes:
        rate: The events per step. By step `t`, there have been `floor(rate * t)`.
        at: The steps that have `count` additional events.
        count: The number of additional events on each step in `at`.
    """

    rate: Weight = 0.0
    at: tuple[Annotated[int, Range(1)], ...] = ()
    count: Count | None = None

    def __attrs_post_init__(self) -> None:
        if bool(self.at) != (self.count is not None):
            raise InputError(
                f"at and count must be set together, but {'count' if self.at else 'at'} is unset; "
                "at lists the steps, and count is the number on each"
            )

    def count_events(self, step: int) -> int:
        """Return the number of events on `step`."""
        steady_count = self._count_steady_events(step) - self._count_steady_events(step - 1)
        return steady_count + (self.count or 0) * self._step_multiplicity[step]

    def _validate_capacity(self, steps: int, available: int, section: str) -> None:
        """Reject a schedule that exceeds the run's `steps`, or the ids `available` in `section`."""
        validate_step("at", max(self.at, default=0), steps)
        total = self._count_steady_events(steps) + (self.count or 0) * len(self.at)
        if total > available:
            keys = " or ".join(key for key in ("rate", "count") if getattr(self, key))
            raise InputError(
                f"{steps:,} steps need {total:,} {section}, but only {available:,} are available; "
                f"lower {keys}, or raise {section}.count, which includes those that start later"
            )

    def _assign_start_steps(
        self, start_steps: Ints, is_candidate: Bools, steps: int, section: str, draws: Draws
    ) -> None:
        """Write the step of each event to `start_steps`, at a random candidate id."""
        self._validate_capacity(steps, int(is_candidate.sum()), section)
        all_steps = np.arange(1, steps + 1)
        event_steps = np.repeat(all_steps, [self.count_events(step) for step in all_steps.tolist()])
        start_steps[sample_ids(is_candidate, len(event_steps), draws)] = event_steps

    @cached_property
    def _step_multiplicity(self) -> Counter[int]:
        return Counter(self.at)

    def _count_steady_events(self, last_step: int) -> int:
        return int(round(self.rate * last_step, 6))  # rounded, because 0.29 * 100 < 29


def state_field() -> Any:
    """Declare a field of a frozen dynamic that holds run state, and is not a scenario key."""
    return attrs.field(init=False, default=None, eq=False, repr=False)


def set_state(dynamic: object, **state: object) -> None:
    """Assign state fields of a frozen dynamic. It is safe because each run has a copy."""
    for name, value in state.items():
        object.__setattr__(dynamic, name, value)


def validate_step(key: str, step: int, last_step: int) -> None:
    """Raise `InputError` if `step`, the value of `key`, is after `last_step`."""
    if step > last_step:
        raise InputError(f"{key} has step {step}, which is after the last step, {last_step}")


def sample_ids(is_candidate: Bools, count: int, draws: Draws) -> Ints:
    """Sample up to `count` candidate ids, in an order that is independent of the other ids."""
    ids = np.flatnonzero(is_candidate)
    return ids[np.argsort(draws.uniform(ids))[:count]]


def assign_item_kinds(world: World, count: int, draws: Draws) -> Ints:
    """Return each item's category, or else the nearest of `count` random items, or else its id."""
    if world.preferences.categories is not None:
        return world.preferences.categories
    points = world.preferences.item_points
    if points is None:
        return np.arange(world.n_items)
    from scipy.cluster.vq import vq  # deferred, because few runs need it

    centroids = points[draws.shuffled(len(points))[:count]]
    return np.asarray(vq(points, centroids)[0], int)


def estimate_kind_memory(key: str, count: int, size: RunSize) -> MemoryRequirements:
    """Return the bytes of the distances in `assign_item_kinds`, whose `count` is set by `key`."""
    if size.categories:
        return {}
    return {f"{key} or items.count": 8 * min(count, size.items) * size.items}


def require_sellers(world: World) -> Ints:
    """Return each item's seller, or raise `InputError` if the market has no sellers."""
    if world.items.seller is None:
        raise InputError("this market has no sellers; set sellers.count")
    return world.items.seller


def find_category_items(world: World, key: str, names: Sequence[int | str]) -> Ints:
    """Return the ids of the items in the categories `names`, which are the value of `key`.

    Raises:
        InputError: If a category is unknown, or the market has no categories.
    """
    categories = world.preferences.categories
    if categories is None:
        raise InputError(f"{key} is set, but this market's items have no categories")
    ids = resolve_ids("category", names, world.items.category_labels, categories.max() + 1)
    return np.flatnonzero(np.isin(categories, ids))


def resolve_ids(
    entity: str, names: Sequence[int | str], labels: Sequence[str] | None, count: int
) -> list[int]:
    """Convert the names of items or categories in a scenario to ids.

    Args:
        entity: "item" or "category", for error messages.
        names: Labels in a fitted market, and otherwise numbers.
        labels: The label of each id, or None if the market has no labels.
        count: The number of ids.

    Raises:
        InputError: If a name is unknown.
    """
    if labels is None:
        for name in names:
            if not (str(name).isdecimal() and int(name) < count):
                raise InputError(f"there is no {entity} {name!r}; ids run from 0 to {count - 1}")
        return [int(name) for name in names]
    label_ids = {label: index for index, label in enumerate(labels) if label is not None}
    for name in names:
        if str(name) not in label_ids:
            raise make_unknown_name_error(entity, str(name), label_ids)
    return [label_ids[str(name)] for name in names]
