"""Print the table of docs/results/bandits.md in which PPO plans against boredom.

Each replicate trains new agents, and evaluates every strategy on one seed that no agent trained on.
The intervals therefore cover the randomness of both the training and the market.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv

import market
from benchmarks.measurement import print_header, print_row
from market.gym import Policy

SCENARIO = "boredom"
OPTIONS: dict[str, Any] = {"episode": "consumer", "action": "query"}
REPLICATE_COUNT = 5
FIRST_TEST_SEED = 1000
ENV_COUNT = 256
TRAINING_REQUESTS = 600_000
# A rollout is one run. The horizon of 10 steps is 2.5 times the time in which boredom fades.
PPO_PARAMETERS = {"n_steps": 40, "batch_size": 1024, "n_epochs": 5, "learning_rate": 0.001}
DISCOUNT = 0.9
OBSERVED_KEYS = "consumer_features", "recent_impression_features"
BUILT_IN_STRATEGIES = [
    "oracle",
    "oracle,explore=0.3",
    "content",
    "item-cf",
    "linucb",
    "popular",
    "random",
]
PLANNER = f"PPO, discount {DISCOUNT}"


class VectorAdapter(VecEnv):
    """Stable-Baselines3's interface to a vector environment whose episodes end together."""

    def __init__(self, envs: gymnasium.vector.VectorEnv) -> None:
        self._envs = envs
        space = gymnasium.spaces.Dict(select_keys(envs.single_observation_space))
        super().__init__(envs.num_envs, space, envs.single_action_space)

    def reset(self) -> dict[str, Any]:
        observations, _ = self._envs.reset(seed=self._seeds[0])
        self._reset_seeds()
        return select_keys(observations)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, _, _ = self._envs.step(self._actions)
        observations = self.reset() if terminated.all() else select_keys(observations)
        return observations, rewards, terminated, [{}] * self.num_envs

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self._envs, attr_name)] * self.num_envs

    close = set_attr = env_method = env_is_wrapped = None  # abstract, but unused in training


def main() -> None:
    torch.set_num_threads(1)
    replicates = [evaluate_replicate(replicate) for replicate in range(REPLICATE_COUNT)]
    print_results(replicates)


def evaluate_replicate(replicate: int) -> dict[str, float]:
    """Return each strategy's clicks per 100 visits."""
    agents = {
        PLANNER: train_agent(DISCOUNT, replicate),
        "PPO, discount 0": train_agent(0, replicate),
        "Always the favourite": partial(select_favorite, period=None),
        "The favourite, except every third step": partial(select_favorite, period=3),
        "Never the favourite": lambda observation: -observation["consumer_features"],
        "A constant query": lambda observation: np.zeros_like(observation["consumer_features"]),
        "Each category in turn": select_next_category,
    }
    strategies = {name: Policy(act, **OPTIONS) for name, act in agents.items()}
    strategies |= {f"`{spec}`": spec for spec in BUILT_IN_STRATEGIES}
    logs = (market.run(SCENARIO, each, FIRST_TEST_SEED + replicate) for each in strategies.values())
    return {
        name: 100 * log.impressions["clicked"].sum() / len(log.visits)
        for name, log in zip(strategies, logs, strict=True)
    }


def train_agent(discount: float, seed: int) -> Callable[[dict[str, Any]], np.ndarray]:
    """Train PPO on the run `seed`, then on runs with random 63-bit seeds, and return its policy."""
    envs = gymnasium.make_vec(
        "market.gym:Market-v0", ENV_COUNT, scenario=SCENARIO, reward="clicks", **OPTIONS
    )
    model = PPO(
        "MultiInputPolicy", VectorAdapter(envs), gamma=discount, seed=seed, **PPO_PARAMETERS
    )
    model.learn(TRAINING_REQUESTS)
    return lambda observation: model.predict(select_keys(observation), deterministic=True)[0]


def select_keys(observation: Any) -> dict[str, Any]:
    return {key: observation[key] for key in OBSERVED_KEYS}


def select_favorite(observation: dict[str, Any], period: int | None) -> np.ndarray:
    """Return the consumer's features, or their opposite on every step that `period` divides."""
    features = observation["consumer_features"]
    return -features if period and observation["step"] % period == 0 else features


def select_next_category(observation: dict[str, Any]) -> np.ndarray:
    category_count = len(observation["consumer_features"])
    return np.eye(category_count)[observation["step"] % category_count]


def print_results(replicates: list[dict[str, float]]) -> None:
    """Print each strategy's mean and the planner's paired lead over it, best first."""
    columns = {name: np.array([row[name] for row in replicates]) for name in replicates[0]}
    print_header("Strategy", "Clicks per 100 visits", f"Lead of {PLANNER}")
    for name, clicks in sorted(columns.items(), key=lambda column: -column[1].mean()):
        lead = "" if name == PLANNER else format_estimate(columns[PLANNER] - clicks)
        print_row(name, format_estimate(clicks), lead)


def format_estimate(samples: np.ndarray) -> str:
    mean, _, high = market.estimate(samples)
    return f"{mean:.1f} ±{high - mean:.1f}"


if __name__ == "__main__":
    main()
