"""Intents: a kind of item that a consumer seeks for a few visits, or after a related purchase."""

from typing import Annotated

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
from strategies._utils.arrays import Floats, Ints, split_batches
from strategies._utils.errors import InputError
from strategies._utils.validation import Probability, Range, config_class
from strategies.memory import MemoryRequirements, RunSize

N_CANDIDATES = 5  # a new intent is the kind of the consumer's favorite of this many random items


@config_class
class Intent(ReportsPreferenceChanges):
    """Gives each consumer an intent: a kind of item that they currently prefer.

        effective utility = (1 - strength) * utility + strength * (1 if intended else 0)

    An item's kind is its category, or else the nearest of `kinds` random items, or else itself.
    Each kind has one successor, in a random cycle that all consumers share.

    Attributes:
        strength: The weight of the intent in the utility.
        duration: The mean number of visits after which an intent is sampled again, by taste.
        follow_up: The probability that a visit's last purchase sets the intent to the successor of
            its kind.
        kinds: The number of kinds, if items have points and no categories.
    """

    strength: Probability = 0.3
    duration: Annotated[float, Range(1, 10**9)] = 3.0
    follow_up: Probability = 0.5
    kinds: KindCount = 20
    _preferences: "IntentPreferences" = state_field()
    _successors: Ints = state_field()

    def memory_needs(self, size: RunSize) -> MemoryRequirements:
        """Return the bytes of the distances that assign the kinds."""
        return estimate_kind_memory("dynamics.intent.kinds", self.kinds, size)

    def start(self, world: World, draws: Draws) -> None:
        """Wrap the world's preferences in `IntentPreferences`, and sample the first intents."""
        if world.fitted:
            raise InputError(
                "it would change the item shares to which this market was fitted; remove it, "
                "since a fit estimates follow-up purchases from the history"
            )
        # Renumbered, so that no successor is a category without items.
        _, item_kinds = np.unique(assign_item_kinds(world, self.kinds, draws), return_inverse=True)
        cycle = draws.of("successors").shuffled(item_kinds.max() + 1)
        preferences = IntentPreferences(
            world.preferences, item_kinds, world.n_consumers, self.strength
        )
        preferences.sample_intents(np.arange(world.n_consumers), draws.of("intents"))
        set_state(self, _preferences=preferences, _successors=np.roll(cycle, -1)[cycle.argsort()])
        world.replace_preferences(preferences)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        preferences = self._preferences
        visitors = outcome.visitors
        previous_intents = preferences.intents[visitors]
        has_expired = draws.of("expiry").uniform(visitors) < 1 / self.duration
        preferences.sample_intents(visitors[has_expired], draws.of("intents"))

        purchases = outcome.purchases
        is_last = np.diff(purchases.visit, append=len(visitors)) > 0
        is_followed = draws.of("follow_up").uniform(purchases.consumers) < self.follow_up
        triggers = purchases.take(is_last & is_followed)
        kinds = preferences.item_kinds[triggers.items]
        preferences.intents[triggers.consumers] = self._successors[kinds]
        if self.strength:
            world.tastes_moved(visitors[preferences.intents[visitors] != previous_intents])


class IntentPreferences(PreferencesWrapper):
    """A wrapper that mixes the utility of `base` with each consumer's intent.

    Attributes:
        item_kinds: Each item's kind, shape `(n_items,)`.
        intents: The kind that each consumer seeks, shape `(n_consumers,)`.
    """

    def __init__(
        self, base: Preferences, item_kinds: Ints, n_consumers: int, strength: float
    ) -> None:
        super().__init__(base)
        self.item_kinds = item_kinds
        self.intents = np.zeros(n_consumers, np.int64)
        self._strength = strength

    def sample_intents(self, consumers: Ints, draws: Draws) -> None:
        """Replace the intents of `consumers`. Comparing a few items avoids a catalog scan."""
        for batch in split_batches(len(consumers), N_CANDIDATES):
            ids = consumers[batch]
            candidates = (draws.uniforms(ids, N_CANDIDATES) * len(self.item_kinds)).astype(np.int64)
            favorites = self.base.utility(ids[:, None], candidates).argmax(axis=1)
            self.intents[ids] = self.item_kinds[candidates[np.arange(len(ids)), favorites]]

    def utility(self, consumers: Ints, items: Ints) -> Floats:
        """Return the base utility, mixed with 1 for the intended kind and with 0 for the others."""
        intent_term = np.where(self.item_kinds[items] == self.intents[consumers], self._strength, 0)
        return np.asarray((1 - self._strength) * self.base.utility(consumers, items) + intent_term)
