"""A small market and a deterministic agent, which the tests of the environments share."""

import gymnasium
import numpy as np

from tests.support import load_small_scenario

ENV_ID = "market.gym:Market-v0"
STOREFRONT = load_small_scenario(
    "storefront", site__product={"slate": 3}, consumers__choice__click=0.9
)


def make_env(scenario=STOREFRONT, reward="clicks", **options):
    return gymnasium.make(ENV_ID, scenario=scenario, reward=reward, **options)


def get_request(observation):
    return observation["step"], observation["consumer"], observation["context"].item()


def sample_action(observation, action_type="slate"):
    """Return a random action, seeded by the observation. Some items are repeated or ineligible."""
    recent_items = [
        *observation.get("recent_items", ()),
        *observation.get("recent_impressions", ()),
    ]
    rng = np.random.default_rng([value + 1 for value in (*get_request(observation), *recent_items)])
    if action_type == "query":
        return rng.uniform(-1, 1, observation["item_features"].shape[1])
    return rng.integers(len(observation["action_mask"]), size=20)
