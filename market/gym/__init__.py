"""Any scenario as a Gymnasium environment: `gymnasium.make("market.gym:Market-v0")`."""

import gymnasium

from market.gym.env import MarketEnv
from market.gym.policy import Policy

__all__ = ["MarketEnv", "Policy"]

gymnasium.register(
    "Market-v0",
    entry_point="market.gym.env:MarketEnv",
    vector_entry_point="market.gym.vector_env:make_vector_env",
)
