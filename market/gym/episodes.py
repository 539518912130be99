"""The two kinds of episode of a single environment: a whole run, and one consumer's visits."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from market.gym.actions import decode_actions
from market.gym.cohort import Cohort
from market.gym.observations import Observation, ObservationEncoder, Request
from market.gym.sequential_simulation import Response, SequentialSimulation
from market.gym.task import Task
from market.simulation.simulation import Simulation
from strategies._utils.arrays import EMPTY
from strategies._utils.errors import InputError

REWARD_TOLERANCE = 1e-9


class ConsumerEpisode:
    """The requests of one consumer, as a `Cohort` of one without the batch axis."""

    def __init__(self, task: Task, simulation: Simulation, rng: np.random.Generator) -> None:
        self._cohort = Cohort(task, simulation, 1, rng)

    @property
    def simulation(self) -> Simulation:
        """The run."""
        return self._cohort.simulation

    @property
    def is_complete(self) -> bool:
        """Whether the consumer has no further request."""
        return self._cohort.is_complete

    @property
    def request(self) -> Request[int]:
        """The current request."""
        return Request._make(map(_remove_batch_axis, self._cohort.request))

    def encode_observation(self) -> Observation:
        """Return the observation of `request`."""
        return self._cohort.encode_request(self.request)

    def step(self, action: ArrayLike) -> tuple[float, dict[str, Any]]:
        """Answer the current request, and return the reward and the info of `MarketEnv.step`."""
        rewards, info = self._cohort.step(np.asarray(action)[None])
        return rewards.item(), {name: _remove_batch_axis(array) for name, array in info.items()}


class RunEpisode:
    """The requests of every consumer, one at a time.

    Attributes:
        request: The current request, or the last one once the run is complete.

    Raises:
        InputError: If the run has no visits.
    """

    def __init__(self, task: Task, simulation: Simulation) -> None:
        self._task = task
        self._sequence = SequentialSimulation(simulation)
        if self._sequence.request is None:
            raise InputError(
                f"no visits with seed {simulation.seed}; raise steps or consumers.count"
            )
        self.request = self._sequence.request
        self._empty_slate = np.full(task.max_slate_size, EMPTY)
        self._encoder = ObservationEncoder(simulation.history, recent_impressions=None)
        self._unconfirmed_reward = 0.0  # returned since the engine last served a round

    @property
    def simulation(self) -> Simulation:
        """The run."""
        return self._sequence.simulation

    @property
    def is_complete(self) -> bool:
        """Whether the run has ended."""
        return self._sequence.request is None

    def encode_observation(self) -> Observation:
        """Return the observation of `request`."""
        return self._encoder.encode_request(self.request)

    def step(self, action: ArrayLike) -> tuple[float, dict[str, Any]]:
        """Answer the current request, and return the reward and the info of `MarketEnv.step`."""
        task = self._task
        sequence = self._sequence
        request = sequence.request
        assert request
        slate = decode_actions(
            task.action_type,
            np.asarray(action)[None],
            self.simulation.history,
            request.k,
            request.eligible[None],
        )[0]
        response = sequence.answer_request(slate)
        reward = self._compute_reward(request.consumer, response)
        self._unconfirmed_reward += reward
        correction = 0.0
        if outcomes := sequence.advance_request():
            # A visit that is simulated alone cannot know that another takes an item's last units.
            logged_reward = sum(float(task.get_rewards(outcome)[1].sum()) for outcome in outcomes)
            if not math.isclose(logged_reward, self._unconfirmed_reward, abs_tol=REWARD_TOLERANCE):
                correction = logged_reward - self._unconfirmed_reward
            self._unconfirmed_reward = 0.0
            if sequence.request:
                self._encoder = ObservationEncoder(self.simulation.history, recent_impressions=None)
        self.request = sequence.request or request

        # A vector environment stacks infos, so their arrays have the same length on every page.
        padded_slate = self._empty_slate.copy()
        padded_slate[: len(slate)] = response.slate
        clicked = np.zeros(len(padded_slate), bool)
        for position in response.clicked_positions:
            clicked[position] = True
        info = {
            "slate": padded_slate,
            "clicked": clicked,
            "replaced": slate.tolist().count(EMPTY),
            "correction": correction,
        }
        return reward + correction, info

    def _compute_reward(self, consumer: int, response: Response) -> float:
        reward_type = self._task.reward_type
        if reward_type == "clicks":
            return float(len(response.clicked_positions))
        items = response.purchased_items
        if not len(items):
            return 0.0
        world = self.simulation.world
        evaluate = world.cost if reward_type == "revenue" else world.preferences.utility
        return float(evaluate(np.full_like(items, consumer), items).sum())


def _remove_batch_axis(array: Any) -> Any:
    return array.item() if array.ndim == 1 else array[0]
