"""Dynamics by which purchases or impressions change the consumers' preferences."""

from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from market.model.dynamics.base import (
    KindCount,
    ReportsPreferenceChanges,
    assign_item_kinds,
    estimate_kind_memory,
    set_state,
    state_field,
)
from market.model.outcome import Outcome
from market.model.preferences.base import Preferences
from market.model.preferences.wrapper import PreferencesWrapper
from market.model.random_streams import Draws
from market.model.world import World
from strategies._kernels import jit_cached, jit_inline
from strategies._utils.arrays import Bools, Floats, Ints, is_outer_product
from strategies._utils.errors import InputError
from strategies._utils.validation import Probability, config_class
from strategies.memory import MemoryRequirements, RunSize

ExposureType = Literal["bought", "shown"]

MAX_SATIATION_CELLS = 500_000_000  # consumers times item kinds, at 8 bytes each


@config_class
class Drift(ReportsPreferenceChanges):
    """Moves each consumer's taste toward the items to which they are exposed.

    Attributes:
        rate: The share of the distance to the item by which each exposure moves the taste.
        toward: Whether an exposure is a purchase ("bought") or an impression ("shown").
    """

    rate: Probability = 0.02
    toward: ExposureType = "bought"

    def start(self, world: World, draws: Draws) -> None:
        """Reject preferences that do not implement `move`."""
        no_ids = np.empty(0, np.int64)
        try:
            world.preferences.move(no_ids, no_ids, self.rate)
        except NotImplementedError:
            raise InputError(
                "this taste cannot drift; add move(consumers, items, share) to its preferences"
            ) from None

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        if self.rate:
            consumers, items = _get_exposures(outcome, self.toward)
            for mask in _iter_distinct_consumer_masks(consumers):
                world.preferences.move(consumers[mask], items[mask], self.rate)
            world.tastes_moved(np.unique(consumers))


@config_class
class Boredom(ReportsPreferenceChanges):
    """Lowers the utility of the kinds of item to which a consumer was recently exposed.

    An item's kind is its category, or else the nearest of `kinds` random items, or else itself.

    Attributes:
        strength: The share of a kind's remaining utility that each exposure removes.
        fade: The share of the removed utility that each step restores.
        of: Whether an exposure is a purchase ("bought") or an impression ("shown").
        kinds: The number of kinds, if items have points and no categories.
    """

    strength: Probability = 0.1
    fade: Probability = 0.1
    of: ExposureType = "bought"
    kinds: KindCount = 20
    _preferences: "SatiatedPreferences" = state_field()

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Return the bytes of the satiation matrix, and of the distances that assign the kinds."""
        n_rows = size.consumers + size.visitors  # a step copies the rows of its visitors
        if size.categories:
            return {"the categories or consumers.count": 8 * n_rows * size.categories}
        return {
            "dynamics.boredom.kinds or consumers.count": 8 * min(self.kinds, size.items) * n_rows,
            **estimate_kind_memory("dynamics.boredom.kinds", self.kinds, size),
        }

    def start(self, world: World, draws: Draws) -> None:
        """Wrap the world's preferences in `SatiatedPreferences`."""
        item_kinds = assign_item_kinds(world, self.kinds, draws)
        n_kinds = int(item_kinds.max()) + 1
        if world.n_consumers * n_kinds > MAX_SATIATION_CELLS:
            raise InputError(
                f"{world.n_consumers:,} consumers times {n_kinds:,} kinds of item is above the "
                f"limit of {MAX_SATIATION_CELLS:,}; use fewer consumers, categories or kinds"
            )
        satiation = np.zeros((world.n_consumers, n_kinds))
        preferences = SatiatedPreferences(world.preferences, item_kinds, satiation, self.fade)
        set_state(self, _preferences=preferences)
        world.replace_preferences(preferences)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        visitors = outcome.visitors
        self._preferences.apply_decay(visitors, outcome.step)
        satiation = self._preferences.satiation
        consumers, items = _get_exposures(outcome, self.of)
        for mask in _iter_distinct_consumer_masks(consumers):
            cells = (consumers[mask], self._preferences.item_kinds[items[mask]])
            satiation[cells] += self.strength * (1 - satiation[cells])
        # Any nonzero satiation decays before the next visit, even without a new exposure.
        world.tastes_moved(visitors[satiation[visitors].any(axis=1)])


class SatiatedPreferences(PreferencesWrapper):
    """A wrapper that lowers the utility of `base` by `satiation * abs(utility)`.

    The decay is applied lazily, so consumers who do not visit cost no time.

    Attributes:
        item_kinds: Each item's kind, shape `(n_items,)`.
        satiation: As of each consumer's last `apply_decay`, shape `(n_consumers, n_kinds)`.
    """

    def __init__(self, base: Preferences, item_kinds: Ints, satiation: Floats, fade: float) -> None:
        super().__init__(base)
        self.item_kinds = item_kinds
        self.satiation = satiation
        self._fade = fade
        self._step = 0
        self._update_steps = np.zeros(len(satiation), np.int64)

    def apply_decay(self, consumers: Ints, step: int) -> None:
        """Advance the clock to the end of `step`, and update the satiation of `consumers`."""
        self._step = step
        self.satiation[consumers] *= self._compute_decay(consumers)[:, None]
        self._update_steps[consumers] = step

    def utility(self, consumers: Ints, items: Ints) -> Floats:
        """Return the base utility, lowered by the current satiation."""
        utility = self.base.utility(consumers, items)
        decay = self._compute_decay(consumers)
        if not is_outer_product(consumers, items):
            satiation = self.satiation[consumers, self.item_kinds[items]] * decay
            return np.asarray(_apply_satiation(utility, satiation))
        satiation = self.satiation[consumers[:, 0]] * decay
        utility = np.require(utility, float, "C")
        return _apply_satiation_to_matrix(utility, satiation, self.item_kinds[items[0]])

    def interest(
        self, consumers: Ints, items: Ints, utility: Floats, best_utility: Floats
    ) -> Floats:
        # The satiation is applied here too, because the interest of `base` may not read `utility`.
        satiation = self.satiation[consumers, self.item_kinds[items]]
        remaining_share = 1 - satiation * self._compute_decay(consumers)
        interest = self.base.interest(consumers, items, utility, best_utility)
        return np.asarray(interest + np.log(remaining_share + 1e-12))

    def _compute_decay(self, consumers: Ints) -> Floats:
        return np.asarray((1 - self._fade) ** (self._step - self._update_steps[consumers]))


@jit_inline
def _apply_satiation(utility: Any, satiation: Any) -> Any:
    return utility - satiation * np.abs(utility)


@jit_cached
def _apply_satiation_to_matrix(utility: Floats, satiation: Floats, column_kinds: Ints) -> Floats:
    result = np.empty_like(utility)
    for row in range(len(result)):
        for column, kind in enumerate(column_kinds):
            # An unsigned index skips the check for a negative one.
            kind_satiation = satiation[row, np.uint64(kind)]
            result[row, column] = _apply_satiation(utility[row, column], kind_satiation)
    return result


def _get_exposures(outcome: Outcome, exposure_type: ExposureType) -> tuple[Ints, Ints]:
    events = outcome.purchases if exposure_type == "bought" else outcome.impressions
    return events.consumers, events.items


def _iter_distinct_consumer_masks(consumers: Ints) -> Iterator[Bools]:
    """Partition sorted `consumers` into masks that each select a consumer at most once.

    A consumer's first entry comes last, so that the top of a slate has the most recent effect.
    """
    occurrence = np.arange(len(consumers)) - np.searchsorted(consumers, consumers)
    for index in range(occurrence.max(initial=-1), -1, -1):
        yield occurrence == index
