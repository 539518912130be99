"""Dynamics by which items and consumers enter and leave the market."""

from typing import Annotated

import numpy as np

from market.model.dynamics.base import EventSchedule, ReportsPreferenceChanges, sample_ids
from market.model.outcome import Outcome
from market.model.random_streams import Draws
from market.model.world import World
from strategies._utils.arrays import Ints
from strategies._utils.validation import Count, Probability, Range, config_class


@config_class
class Launches(EventSchedule):
    """Keeps random items off sale until their scheduled launch.

    Attributes:
        rate: The launches per step, which may be a fraction.
        at: The steps that have `count` additional launches.
        count: The number of additional launches on each step in `at`.
    """

    def start(self, world: World, draws: Draws) -> None:
        """Assign the launch steps."""
        launched = world.items.launched
        self._assign_start_steps(launched, launched == 0, world.steps, "items", draws)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        """Do nothing, because the engine puts each item on sale at its launch step."""


@config_class
class Retirements(EventSchedule):
    """Retires items by age, and random items on a schedule.

    Attributes:
        rate: The random retirements per step, which may be a fraction.
        at: The steps that have `count` additional retirements.
        count: The number of additional retirements on each step in `at`.
        age: The number of steps for which an item stays on sale. By default it is unlimited.
    """

    age: Count | None = None

    def start(self, world: World, draws: Draws) -> None:
        """Reject a schedule that needs more steps or items than the run has."""
        self._validate_capacity(world.steps, world.n_items, "items")

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        if self.age:
            world.retire(_sample_expired_items(world, self.age, draws.of("age")))
        if count := self.count_events(world.step):
            world.retire(sample_ids(world.listed, count, draws))


@config_class
class Arrivals(EventSchedule):
    """Delays random consumers until their scheduled arrival.

    Attributes:
        rate: The arrivals per step, which may be a fraction.
        at: The steps that have `count` additional arrivals.
        count: The number of additional arrivals on each step in `at`.
    """

    def start(self, world: World, draws: Draws) -> None:
        """Assign the arrival steps."""
        joined = world.consumers.joined
        self._assign_start_steps(joined, joined <= 1, world.steps, "consumers", draws)

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        """Do nothing, because the engine starts each consumer's visits at their arrival step."""


@config_class
class Churn(ReportsPreferenceChanges):
    """Makes consumers leave, or visit less often, after a poor visit.

    A visit to buy is good if the consumer bought a relevant item, by any route, and is otherwise
    poor. A visit to browse is neither.

    Attributes:
        leave: The probability of leaving after a poor visit.
        slow: The share of their interest that a consumer who stays loses after a poor visit.
        recover: The share of the lost interest that a good visit restores.
    """

    leave: Probability = 0.05
    slow: Annotated[float, Range(0, 0.99)] = 0.0
    recover: Probability = 0.5

    def __call__(self, world: World, outcome: Outcome, draws: Draws) -> None:
        visitors = outcome.visitors
        purchases = outcome.purchases
        # Relevant impressions do not count, because any long enough slate contains one.
        is_good = np.zeros(len(visitors), bool)
        is_good[purchases.visit[purchases.relevant]] = True
        is_poor = outcome.buying & ~is_good
        is_leaving = is_poor & (draws.uniform(visitors) < self.leave)
        world.leave(visitors[is_leaving])

        interest = world.consumers.interest[visitors]
        interest[is_poor & ~is_leaving] *= 1 - self.slow
        interest[is_good] += self.recover * (1 - interest[is_good])
        world.set_interest(visitors, interest)


def _sample_expired_items(world: World, max_age: int, draws: Draws) -> Ints:
    """Return the listed items whose last step on sale is the current one."""
    items = np.flatnonzero(world.listed)
    launched = world.items.launched[items]
    remaining_steps = max_age - (world.step - np.maximum(launched, 1))  # including this step
    # Items that predate the run have uniform ages, so they expire evenly over `max_age` steps.
    expires_early = (launched == 0) & (draws.uniform(items) * remaining_steps < 1)
    return np.asarray(items[expires_early | (remaining_steps <= 1)])
