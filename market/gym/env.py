"""The Gymnasium environment: an episode is a run, an observation a request, an action a slate."""

import math
import os
from collections.abc import Mapping
from functools import cache
from threading import Thread
from typing import Any, Literal

import gymnasium
import numpy as np
import polars as pl
from gymnasium import spaces
from numpy.typing import ArrayLike

from market.config.loading import ScenarioLike
from market.gym.encoding import Observation, ObservationEncoder, decode_action
from market.gym.sequential_simulation import Response, SequentialSimulation
from market.log.reader import Log
from market.model.outcome import Outcome
from market.simulation.run_config import build_final_run_config
from market.simulation.simulation import Simulation
from market.simulation.state import State
from strategies._utils.arrays import EMPTY
from strategies._utils.errors import InputError, RunError, make_unknown_name_error
from strategies._utils.validation import validate_value

Reward = Literal["clicks", "revenue", "utility"]

REWARD_TOLERANCE = 1e-9
POLARS_TIMEOUT_SECONDS = 10.0  # for a query that takes a millisecond
_IMPORTING_PROCESS_ID = os.getpid()


class MarketEnv(gymnasium.Env[Observation, ArrayLike]):
    """A scenario in which the agent serves every page, one request at a time.

    Args:
        scenario: A bundled scenario's name, a file's path or a `Scenario`.
        reward: What to sum over the visitor's clicks or purchases between one page and the next.
        values: Overrides by dotted key, as with `--set`.
        market_seed: The seed of every episode's run. By default each episode has its own.

    Attributes:
        observation_space: A dict with the consumer, the page and the mask of eligible items.
        action_space: An item id for each position of the largest slate.

    Raises:
        InputError: If an argument is invalid, or the market lacks the events that `reward` sums.
    """

    def __init__(
        self,
        scenario: ScenarioLike = "storefront",
        reward: Reward = "utility",
        *,
        values: Mapping[str, Any] | None = None,
        market_seed: int | None = None,
    ) -> None:
        self._reward_type = validate_value("reward", reward, Reward)
        self._market_seed = market_seed
        self._config = build_final_run_config(scenario, None, values)
        self._episode: SequentialSimulation | None = None
        memory = self._config.estimate_memory()
        memory.validate()
        # Not a `Simulation`, whose log would start Polars' threads before any worker is forked.
        state = State(self._config, 0, memory)
        if reward == "clicks" and not state.choices.has_clicks:
            raise InputError(
                'reward="clicks" needs a click model; set consumers.choice.kind = "clicks"'
            )
        if reward == "revenue" and state.world.items.price is None:
            raise InputError('reward="revenue" needs prices; set items.price')
        site = state.scenario.site
        max_slate_size = max(page.slate for page in site.placements.values())
        encoder = ObservationEncoder(state.router.histories.get_history())
        self.observation_space = encoder.build_space(state.scenario.steps, max_slate_size)
        self.action_space = spaces.MultiDiscrete(np.full(max_slate_size, state.world.n_items))
        self._empty_slate = np.full(max_slate_size, EMPTY)

    @property
    def log(self) -> Log:
        """The episode's events, through the market's last completed step."""
        return self._require_episode().simulation.log

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start a new run, and return its first observation and an empty info dict.

        Args:
            seed: The run's seed, unless `market_seed` is set. By default it is sampled.
            options: `{"out": directory}` writes the episode's log to that directory.

        Raises:
            InputError: If an option is unknown, or the run has no visits.
            RunError: If this process is a forked worker in which Polars would deadlock.
        """
        super().reset(seed=seed)
        _check_forked_worker()
        options = options or {}
        if unknown_keys := options.keys() - {"out"}:
            raise make_unknown_name_error("option", unknown_keys.pop(), ["out"])
        if self._market_seed is not None:
            seed = self._market_seed
        elif seed is None:
            seed = int(self.np_random.integers(2**63))
        simulation = Simulation(self._config, seed=seed, out=options.get("out"))
        self._episode = SequentialSimulation(simulation)
        if self._episode.request is None:
            raise InputError(f"no visits with seed {seed}; raise steps or consumers.count")
        self._encoder = ObservationEncoder(simulation.history)
        self._unconfirmed_reward = 0.0  # returned since the engine last served a round
        return self._encoder.encode_request(self._episode.request), {}

    def step(self, action: ArrayLike) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Answer the current request with `action`, an array of item ids, best first.

        Returns:
            The observation, reward, terminated, truncated and info of the Gymnasium API. Info has
            the `slate` after fallback, its `clicked` mask, the number of `replaced` items, and the
            `correction` of earlier rewards that this reward includes.

        Raises:
            InputError: If `action` is too short, or has a value that is not an item id.
        """
        episode = self._require_episode()
        request = episode.request
        if request is None:
            raise gymnasium.error.ResetNeeded("the episode has terminated; call reset")
        slate = decode_action(action, request)
        response = episode.answer_request(slate)
        reward = self._compute_reward(request.consumer, response)
        self._unconfirmed_reward += reward
        correction = 0.0
        if outcomes := episode.advance_request():
            # A visit that is simulated alone cannot know that another takes an item's last units.
            logged_reward = sum(map(self._sum_logged_reward, outcomes))
            if not math.isclose(logged_reward, self._unconfirmed_reward, abs_tol=REWARD_TOLERANCE):
                correction = logged_reward - self._unconfirmed_reward
            self._unconfirmed_reward = 0.0
            if episode.request:
                self._encoder = ObservationEncoder(episode.simulation.history)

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
        observation = self._encoder.encode_request(episode.request or request)
        terminated = episode.request is None
        truncated = False
        return observation, reward + correction, terminated, truncated, info

    def _require_episode(self) -> SequentialSimulation:
        if self._episode is None:
            raise gymnasium.error.ResetNeeded("no episode has started; call reset first")
        return self._episode

    def _compute_reward(self, consumer: int, response: Response) -> float:
        if self._reward_type == "clicks":
            return float(len(response.clicked_positions))
        items = response.purchased_items
        if not len(items):
            return 0.0
        world = self._require_episode().simulation.world
        evaluate = world.cost if self._reward_type == "revenue" else world.preferences.utility
        return float(evaluate(np.full_like(items, consumer), items).sum())

    def _sum_logged_reward(self, outcome: Outcome) -> float:
        event_rewards: Any = {
            "clicks": outcome.impressions.clicked,
            "revenue": outcome.purchases.revenue,
            "utility": outcome.purchases.utility,
        }
        return float(np.nansum(event_rewards[self._reward_type]))


def _check_forked_worker() -> None:
    """Raise `RunError` in a forked process in which Polars would deadlock.

    On Linux a vector environment forks its workers, and Polars' threads do not survive a fork.
    Constructing an environment starts none, but the user's script may have. Polars does not expose
    whether its threads have started, so the only test is a query with a timeout.
    """
    process_id = os.getpid()
    if process_id != _IMPORTING_PROCESS_ID and not _is_polars_responsive(process_id):
        raise RunError(
            "this worker was forked after Polars had been used, and Polars cannot run in it; "
            'pass vector_kwargs={"context": "spawn"} to make_vec'
        )


@cache
def _is_polars_responsive(process_id: int) -> bool:
    """Run a query on Polars' thread pool. `process_id` is the cache key, as a fork inherits it."""
    query = pl.LazyFrame({"key": [0, 1, 0]}).group_by("key").len().sort("key")
    thread = Thread(target=query.collect, daemon=True)
    thread.start()
    thread.join(POLARS_TIMEOUT_SECONDS)
    return not thread.is_alive()
