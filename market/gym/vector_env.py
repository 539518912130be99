"""The vector environment, whose step is one of the engine's rounds."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from market.config.loading import ScenarioLike
from market.gym.actions import ActionType
from market.gym.cohort import Cohort
from market.gym.observations import Observation
from market.gym.task import Reward, Task
from market.log.reader import Log
from strategies._utils.arrays import Bools, Floats
from strategies._utils.errors import InputError
from strategies._utils.validation import Count, validate_value


class MarketVectorEnv(VectorEnv[Observation, ArrayLike, NDArray[Any]]):
    """Environments with `episode="consumer"`, each of which follows a consumer of one shared run.

    An environment whose consumer is not waiting for a page has `places` of 0, and its action is
    ignored. All terminate when the run ends. See `MarketEnv` for the arguments and the methods.

    Raises:
        InputError: If an argument is invalid, or `num_envs` exceeds the number of consumers.
    """

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int,
        scenario: ScenarioLike = "storefront",
        reward: Reward = "utility",
        *,
        action: ActionType = "slate",
        values: Mapping[str, Any] | None = None,
        market_seed: int | None = None,
        render_mode: str | None = None,
    ) -> None:
        self.num_envs = validate_value("num_envs", num_envs, Count)
        self._task = task = Task(scenario, reward, "consumer", action, values, market_seed)
        if num_envs > task.n_consumers:
            raise InputError(
                f"num_envs is {num_envs}, but the market has only {task.n_consumers} consumers to "
                "follow; raise consumers.count"
            )
        self._cohort: Cohort | None = None
        self.single_observation_space = task.observation_space
        self.single_action_space = task.action_space
        self.observation_space = batch_space(task.observation_space, num_envs)
        self.action_space = batch_space(task.action_space, num_envs)

    @property
    def log(self) -> Log:
        """The shared run's events, through its last completed step."""
        return self._require_cohort().simulation.log

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start a new run, and sample the consumer of each environment."""
        super().reset(seed=seed)
        simulation = self._task.start_simulation(seed, options, self.np_random)
        self._cohort = Cohort(self._task, simulation, self.num_envs, self.np_random)
        self._is_terminated = False
        return self._encode_observations(), {}

    def step(self, actions: ArrayLike) -> tuple[Observation, Floats, Bools, Bools, dict[str, Any]]:
        """Answer the round with an action for each environment, or reset if the run has ended."""
        cohort = self._require_cohort()
        if np.shape(actions)[:1] != (self.num_envs,):
            raise InputError(
                f"actions must have a row for each of the {self.num_envs} environments, "
                f"got shape {np.shape(actions)}"
            )
        if self._is_terminated:
            observations, info = self.reset()
            rewards = np.zeros(self.num_envs)
        else:
            has_request = cohort.request.k > 0
            rewards, info = cohort.step(actions)
            info |= {f"_{name}": has_request for name in info}  # Gymnasium's masks of valid rows
            observations = self._encode_observations()
            self._is_terminated = cohort.is_complete
        terminated = np.full(self.num_envs, self._is_terminated)
        return observations, rewards, terminated, np.zeros_like(terminated), info

    def action_masks(self) -> Bools:
        """Return the result of `MarketEnv.action_masks`, with a row for each environment."""
        return np.tile(self._require_cohort().request.eligible, self._task.max_slate_size)

    def _require_cohort(self) -> Cohort:
        if self._cohort is None:
            raise gymnasium.error.ResetNeeded("no episode has started; call reset first")
        return self._cohort

    def _encode_observations(self) -> Observation:
        cohort = self._require_cohort()
        observations = cohort.encode_request(cohort.request)
        for name, space in self._task.observation_space.items():
            # A shared table is a read-only view, because a copy per row costs more than a step.
            if np.shape(observations[name]) == space.shape:
                shape = (self.num_envs, *np.shape(observations[name]))
                observations[name] = np.broadcast_to(observations[name], shape)
        return observations


def make_vector_env(num_envs: int, **options: Any) -> VectorEnv[Any, Any, Any]:
    """Create the default result of `gymnasium.make_vec`, from the arguments of `MarketEnv`."""
    if options.get("episode") != "consumer":  # separate runs have no round in common
        return gymnasium.make_vec("Market-v0", num_envs, "sync", **options)
    del options["episode"]
    return MarketVectorEnv(num_envs, **options)
