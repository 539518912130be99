"""Stable-Baselines3 accepts the environment as it is, and `Policy` serves what it trains."""

import pytest

import market
from market.gym import Policy
from tests.market.gym.support import ENV_ID, STOREFRONT, make_env

pytestmark = pytest.mark.slow

SHORT_TRAINING = {"n_steps": 64, "n_epochs": 1, "seed": 0}


@pytest.mark.filterwarnings("ignore:Your observation .*features has an unconventional shape")
@pytest.mark.filterwarnings("error::UserWarning:stable_baselines3.common.env_checker")
@pytest.mark.parametrize("episode", ["run", "consumer"])
@pytest.mark.parametrize("action_type", ["slate", "query"])
def test_checker_passes_and_trained_ppo_serves_run(episode, action_type):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_checker import check_env

    env = make_env(episode=episode, action=action_type)
    check_env(env)
    model = PPO("MultiInputPolicy", env, **SHORT_TRAINING)
    initial_weights = model.policy.parameters_to_vector()
    model.learn(64)
    assert (model.policy.parameters_to_vector() != initial_weights).any()

    def select_action(observation):
        return model.predict(observation, deterministic=True)[0]

    log = market.run(STOREFRONT, Policy(select_action, episode=episode, action=action_type))
    assert log.impressions["fallback"].mean() < 0.5


@pytest.mark.filterwarnings("ignore:.*render_mode='rgb_array'")  # which `make_vec_env` passes
def test_maskable_ppo_selects_only_eligible_items():
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.env_util import make_vec_env

    overrides = {"site": {"slate": 1}, "consumers.prior_ratings": 20}
    envs = make_vec_env(ENV_ID, 2, env_kwargs={"scenario": STOREFRONT, "values": overrides})
    replaced_counts = []

    def record_replacements(variables, _):
        replaced_counts.extend(info["replaced"] for info in variables["infos"])
        return True

    MaskablePPO("MultiInputPolicy", envs, **SHORT_TRAINING).learn(128, record_replacements)
    assert replaced_counts == [0] * 128
