"""The step of each consumer's next visit. A consumer who is not visiting has no process."""

import numpy as np

from market.model.random_streams import Draws
from market.model.world import NEVER, Change, Effect, World
from strategies._utils.arrays import Bools, Floats, Ints


class VisitSchedule:
    """Samples the geometric waiting time between each consumer's visits."""

    def __init__(self, world: World, draws: Draws) -> None:
        self._world = world
        self._draws = draws
        self._next_visit_steps = np.empty(world.n_consumers, np.int32)
        # Most markets use neither feature, and evaluating them takes a tenth of a small run.
        self._has_browsing = bool(world.consumers.browse_probability.any())
        self._has_forced_purchases = bool(world.consumers.buys_on_joining.any())
        self._sample_next_visits(np.arange(world.n_consumers))

    def get_visitors(self) -> Ints:
        """Return the ids of the current step's visitors, in ascending order."""
        return np.flatnonzero(self._next_visit_steps == self._world.step)

    def sample_buying(self, visitors: Ints) -> Bools:
        """Sample whether each of `visitors` intends to buy, as opposed to only browsing."""
        if not self._has_browsing:
            return np.ones(len(visitors), bool)
        uniform_sample = self._draws.of("buy", self._world.step).uniform(visitors)
        purchase_probability = self._world.consumers.purchase_probability[visitors]
        visit_probability = self._get_visit_probability(visitors)
        is_forced: Bools = self._get_forced_purchase_steps(visitors) == self._world.step
        return is_forced | (uniform_sample * visit_probability < purchase_probability)

    def reschedule_visits(self, visitors: Ints, changes: list[Change]) -> None:
        """Sample the next visit of the step's `visitors`, and of those whom `changes` affect.

        The geometric distribution is memoryless, so resampling a pending visit adds no bias.
        """
        self._sample_next_visits(visitors)
        for change in changes:
            if Effect.VISITS in change.effect:
                consumers = change.consumers
                if consumers is None:
                    consumers = np.arange(self._world.n_consumers)
                self._sample_next_visits(consumers)

    def _sample_next_visits(self, consumers: Ints) -> None:
        world = self._world
        probability = world.traffic * self._get_visit_probability(consumers)
        probability = np.where(world.consumers.active[consumers], np.minimum(probability, 1), 0)
        waits = self._draws.of("visit", world.step).waits(consumers, probability)
        steps = np.maximum(world.consumers.joined[consumers], world.step + 1) + waits
        if self._has_forced_purchases:
            forced_steps = self._get_forced_purchase_steps(consumers)
            steps = np.where(forced_steps > world.step, forced_steps, steps)
        self._next_visit_steps[consumers] = np.minimum(steps, NEVER)

    def _get_forced_purchase_steps(self, consumers: Ints) -> Ints:
        """Return the step on which each consumer is certain to visit and buy, or 0 for none."""
        population = self._world.consumers
        is_forced = population.buys_on_joining[consumers] & population.active[consumers]
        return np.where(is_forced, population.joined[consumers], 0)

    def _get_visit_probability(self, consumers: Ints) -> Floats:
        purchase_probability = self._world.consumers.purchase_probability[consumers]
        if not self._has_browsing:
            return purchase_probability
        browse_probability = self._world.consumers.browse_probability[consumers]
        return purchase_probability + (1 - purchase_probability) * browse_probability
