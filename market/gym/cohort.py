"""A run that follows some of its consumers, and serves their requests in the engine's rounds."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from market.gym.actions import decode_actions
from market.gym.observations import Observation, ObservationEncoder, RecentImpressions, Request
from market.gym.task import Task
from market.model.choice import CHOICES
from market.model.dynamics import DYNAMICS
from market.model.outcome import Outcome
from market.simulation.simulation import Simulation
from strategies._utils.arrays import EMPTY, Floats, Ints

# The kinds of choice and of dynamic through which no consumer's behavior affects another consumer.
INDEPENDENT_KINDS = {
    "clicks",
    "first",
    "logit",
    "arrivals",
    "boredom",
    "churn",
    "drift",
    "intent",
    "launches",
    "promotion",
    "retirements",
    "season",
}


class Cohort:
    """A random sample of a run's consumers, whom an agent serves. The fallback serves the others.

    Args:
        task: The reward and the type of action.
        simulation: A run that has not started.
        size: The number of consumers to follow.
        rng: Samples the consumers.

    Attributes:
        request: A batch with a row for each followed consumer, whose `k` is 0 unless the consumer
            is waiting for a page in this round.
        is_complete: Whether the run has ended.
    """

    request: Request[Ints]
    is_complete: bool

    def __init__(
        self, task: Task, simulation: Simulation, size: int, rng: np.random.Generator
    ) -> None:
        self.simulation = simulation
        self._task = task
        world = simulation.world
        self._consumers = rng.choice(world.n_consumers, size, replace=False)
        # Each consumer's row in a batch. The others share an extra row, which is discarded.
        self._rows = np.full(world.n_consumers, size)
        self._rows[self._consumers] = np.arange(size)
        # Not read from the history, whose table of impressions takes time and memory.
        self._recent_impressions = RecentImpressions(world.n_consumers)
        if _has_independent_consumers(simulation):
            world.leave(self._rows == size)  # their visits would only cost time
        self._advance_round()

    def encode_request(self, request: Request[Any]) -> Observation:
        """Return the observation of `request`, which is this cohort's batch or a row of it."""
        encoder = ObservationEncoder(self.simulation.history, self._recent_impressions)
        return encoder.encode_request(request)

    def step(self, actions: ArrayLike) -> tuple[Floats, dict[str, Any]]:
        """Answer the round with an action for each followed consumer, and move to the next round.

        Returns:
            The rewards and the info of `MarketEnv.step`, with a row for each followed consumer.
        """
        task = self._task
        size = len(self._consumers)
        shown_slates = np.full((size + 1, task.max_slate_size), EMPTY)
        clicked = np.zeros(shown_slates.shape, bool)
        replaced_counts = np.zeros(size + 1, np.int64)
        rewards = np.zeros(size)
        if (requests := self.simulation.requests()) is not None:
            rows = self._rows[requests.consumers]
            is_followed = rows < size
            followed_rows = rows[is_followed]
            slates = np.full((len(requests), requests.k), EMPTY)
            slates[is_followed] = decode_actions(
                task.action_type,
                np.asarray(actions)[followed_rows],
                requests.history,
                requests.k,
                self.request.eligible[followed_rows],
            )
            outcome = self._answer_round(slates)
            impressions = outcome.impressions
            cells = self._rows[impressions.consumers], impressions.ranks - 1
            shown_slates[cells] = impressions.items
            clicked[cells] = impressions.clicked
            replaced_counts[rows] = np.count_nonzero(slates == EMPTY, axis=1)
            rewards = self._sum_rewards(outcome) + self._advance_round()
        info = {"slate": shown_slates, "clicked": clicked, "replaced": replaced_counts}
        return rewards, {name: array[:size] for name, array in info.items()}

    def _advance_round(self) -> Floats:
        """Serve rounds until a followed consumer waits for a page, and return their rewards.

        A visit's purchases may be reported in a round in which the visitor has no request.
        """
        consumers = self._consumers
        size = len(consumers)
        rewards = np.zeros(size)
        slate_sizes: Ints = np.zeros(size + 1, np.int64)
        while (requests := self.simulation.requests()) is not None:
            rows = self._rows[requests.consumers]
            if rows.min() < size:
                slate_sizes[rows] = requests.k
                break
            empty_slates = np.full((len(requests), requests.k), EMPTY)
            rewards += self._sum_rewards(self._answer_round(empty_slates))
        self.is_complete = requests is None
        eligibility = self.simulation.history.eligibility
        self.request = Request(
            consumers.copy(),
            eligibility.context[consumers],
            slate_sizes[:size],
            eligibility.mask(consumers),
        )
        return rewards

    def _answer_round(self, slates: Ints) -> Outcome:
        outcome = self.simulation.answer(slates)
        step_outcome = self.simulation.outcome
        if step_outcome and step_outcome.step == outcome.step:
            impressions = step_outcome.impressions
            self._recent_impressions.append(impressions.consumers, impressions.items)
        return outcome

    def _sum_rewards(self, outcome: Outcome) -> Floats:
        consumers, amounts = self._task.get_rewards(outcome)
        size = len(self._consumers)
        return np.bincount(self._rows[consumers], amounts, size + 1)[:size].astype(float)


def _has_independent_consumers(simulation: Simulation) -> bool:
    """Return whether each consumer's events are certain not to depend on any other's visits."""
    scenario = simulation.scenario
    components = [*scenario.choices.values(), *scenario.dynamics.values()]
    independent_types = [(CHOICES | DYNAMICS)[kind] for kind in INDEPENDENT_KINDS]
    return (
        all(type(component) in independent_types for component in components)
        and scenario.site.fallback == "random"
        and simulation.world.items.stock is None
        and not simulation.world.fitted
    )
