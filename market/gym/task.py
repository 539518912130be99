"""The options, spaces and runs that the single and the vector environment share."""

import os
from collections.abc import Mapping
from functools import cache
from threading import Thread
from typing import Any, Literal

import numpy as np
import polars as pl

from market.config.loading import ScenarioLike
from market.gym.actions import ActionType, build_action_space
from market.gym.observations import EpisodeType, ObservationEncoder, RecentImpressions
from market.model.outcome import Outcome
from market.simulation.run_config import build_final_run_config
from market.simulation.simulation import Simulation
from market.simulation.state import State
from strategies._utils.arrays import Floats, Ints
from strategies._utils.errors import InputError, RunError, make_unknown_name_error
from strategies._utils.validation import validate_value

Reward = Literal["clicks", "revenue", "utility"]

POLARS_TIMEOUT_SECONDS = 10.0  # for a query that takes a millisecond
_IMPORTING_PROCESS_ID = os.getpid()


class Task:
    """A scenario with a reward, and an agent's interface to it. See `MarketEnv` for the arguments.

    Attributes:
        max_slate_size: The size of the site's largest slate.
        observation_space: The space of one consumer's observations.
        action_space: The space of one consumer's actions.
    """

    def __init__(
        self,
        scenario: ScenarioLike,
        reward: Reward,
        episode: EpisodeType,
        action: ActionType,
        values: Mapping[str, Any] | None,
        market_seed: int | None,
    ) -> None:
        self.reward_type: Reward = validate_value("reward", reward, Reward)
        self.action_type: ActionType = validate_value("action", action, ActionType)
        self.episode_type: EpisodeType = validate_value("episode", episode, EpisodeType)
        self._market_seed = market_seed
        self._config = build_final_run_config(scenario, None, values)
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
        history = state.router.histories.get_history()
        self.n_consumers = history.n_consumers
        self.max_slate_size = max(page.slate for page in site.placements.values())
        impressions = RecentImpressions(self.n_consumers) if episode == "consumer" else None
        encoder = ObservationEncoder(history, impressions)
        self.observation_space = encoder.build_space(state.scenario.steps, self.max_slate_size)
        self.action_space = build_action_space(action, history, self.max_slate_size)

    def start_simulation(
        self, seed: int | None, options: Mapping[str, Any] | None, rng: np.random.Generator
    ) -> Simulation:
        """Start a run. See `MarketEnv.reset` for the arguments. `rng` samples a missing seed."""
        _check_forked_worker()
        options = options or {}
        if unknown_keys := options.keys() - {"out"}:
            raise make_unknown_name_error("option", unknown_keys.pop(), ["out"])
        if self._market_seed is not None:
            seed = self._market_seed
        elif seed is None:
            seed = int(rng.integers(2**63))
        return Simulation(self._config, seed=seed, out=options.get("out"))

    def get_rewards(self, outcome: Outcome) -> tuple[Ints, Floats]:
        """Return the consumer and the amount of each of the rewards in `outcome`."""
        if self.reward_type == "clicks":
            consumers = outcome.impressions.consumers[outcome.impressions.clicked]
            return consumers, np.ones(len(consumers))
        purchases = outcome.purchases
        amounts: Any = purchases.revenue if self.reward_type == "revenue" else purchases.utility
        return purchases.consumers, np.where(np.isnan(amounts), 0, amounts)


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
