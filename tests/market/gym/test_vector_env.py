"""The vector environment gives each followed consumer the events that a full run would."""

from collections import Counter
from functools import partial

import gymnasium
import numpy as np
import polars as pl
import pytest
from gymnasium.vector.utils import iterate
from hypothesis import given, settings

import market
from market.gym import Policy
from tests.generators import scenarios, seeds
from tests.market.gym.support import ENV_ID, STOREFRONT, make_env, sample_action
from tests.support import load_small_scenario


class CohortPolicy(Policy):
    """Leaves the slates of all but `followed` to the site's fallback."""

    followed = ()

    def recommend(self, history, consumers, k, rng):
        slates = super().recommend(history, consumers, k, rng)
        return np.where(np.isin(consumers, self.followed)[:, None], slates, -1)


def make_envs(num_envs, scenario=STOREFRONT, reward="clicks", **options):
    options |= {"scenario": scenario, "reward": reward, "episode": "consumer"}
    return gymnasium.make_vec(ENV_ID, num_envs, **options)


def assert_cohort_matches_run(scenario, seed, reward_type, action_type="slate", num_envs=10):
    """Compare an episode with a run in which all consumers visit, and return the episode's log."""
    act = partial(sample_action, action_type=action_type)
    envs = make_envs(num_envs, scenario, reward_type, action=action_type)
    observations, _ = envs.reset(seed=seed)
    followed = observations["consumer"].tolist()
    rewards = np.zeros(num_envs)
    impressions = []
    terminated = np.zeros(num_envs, bool)
    while not terminated.any():
        assert observations in envs.observation_space
        rows = list(iterate(envs.observation_space, observations))
        observations, step_rewards, terminated, _, info = envs.step([act(row) for row in rows])
        rewards += step_rewards
        assert info["_slate"].tolist() == [row["places"] > 0 for row in rows]
        for row, slate, clicked in zip(rows, info["slate"], info["clicked"], strict=True):
            pairs = zip(slate[slate >= 0], clicked[slate >= 0], strict=True)
            impressions += [(row["step"], row["consumer"], *pair) for pair in pairs]

    policies = {}
    for arm in scenario.site.arms or [None]:
        policies[arm] = CohortPolicy(act, episode="consumer", action=action_type)
        policies[arm].followed = followed
    overrides = {"site.product.strategy": None} if scenario.site.product else {}
    run = market.run(scenario, policies, seed, values=overrides)
    is_followed = pl.col("consumer").is_in(followed) & (pl.col("step") > 0)
    expected = run.impressions.filter(is_followed).with_columns(pl.col("clicked").fill_null(False))
    assert Counter(impressions) == Counter(
        expected.select("step", "consumer", "item", "clicked").rows()
    )
    events = expected if reward_type == "clicks" else run.purchases.filter(is_followed)
    amount = {
        "clicks": pl.col("clicked"),
        "revenue": pl.col("price") * pl.col("quantity"),
        "utility": pl.col("utility"),
    }[reward_type]
    totals = dict(events.group_by("consumer").agg(amount.sum()).rows())
    assert rewards == pytest.approx([totals.get(consumer, 0) for consumer in followed])
    return envs.log


@pytest.mark.parametrize(
    ("reward_type", "action_type"),
    [("clicks", "slate"), ("revenue", "query"), ("utility", "slate")],
)
def test_cohort_matches_run_without_visits_of_other_consumers(reward_type, action_type):
    log = assert_cohort_matches_run(STOREFRONT, 1, reward_type, action_type)
    assert log.purchases.filter(pl.col("step") > 1).height > 3
    assert log.visits.filter(pl.col("step") > 1)["consumer"].n_unique() <= 10


@pytest.mark.parametrize("overrides", [{"items.stock": 1}, {"site.fallback": "popular"}])
def test_other_consumers_visit_if_they_can_affect_cohort(overrides):
    log = assert_cohort_matches_run(market.load_scenario(STOREFRONT, overrides), 1, "revenue")
    assert log.visits.filter(pl.col("step") > 1)["consumer"].n_unique() > 10


def test_cohort_matches_run_when_consumers_leave():
    scenario = load_small_scenario("storefront", dynamics__churn={"leave": 0.9})
    log = assert_cohort_matches_run(scenario, 1, "revenue", num_envs=30)
    assert log.changes.filter(change="left")["step"].min() < log.last_step


@settings(max_examples=settings().max_examples // 3)
# An agent's slates are shown whole, whereas the arms of a run would be interleaved.
@given(scenarios.filter(lambda scenario: not scenario.site.interleaved), seeds)
def test_cohort_matches_run_in_generated_scenarios(scenario, seed):
    assert_cohort_matches_run(scenario, seed, "utility", num_envs=-(-scenario.consumers.count // 2))


def test_vector_env_of_one_matches_single_env():
    env = make_env(episode="consumer")
    envs = make_envs(1)
    observation, _ = env.reset(seed=3)
    observations, _ = envs.reset(seed=3)
    terminated = False
    while not terminated:
        assert all(np.array_equal(observations[key][0], observation[key]) for key in observation)
        assert np.array_equal(envs.action_masks()[0], env.unwrapped.action_masks())
        action = sample_action(observation)
        observation, reward, terminated, *_ = env.step(action)
        observations, rewards, terminations, *_ = envs.step([action])
        assert (reward, terminated) == (rewards[0], terminations[0])


def test_step_after_termination_starts_new_run():
    envs = make_envs(4, "boredom", values={"steps": 2})
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    first_features = envs.reset(seed=0)[0]["item_features"]
    actions = np.zeros((4, 1), int)
    assert not envs.step(actions)[2].any()
    *_, terminated, _, info = envs.step(actions)
    assert terminated.all()
    assert info["episode"]["l"].tolist() == [2] * 4
    observations, rewards, terminated, *_ = envs.step(actions)
    assert observations["step"].tolist() == [1] * 4
    assert not rewards.any() and not terminated.any()
    assert not np.array_equal(observations["item_features"], first_features)


def test_invalid_batch_size_is_rejected():
    with pytest.raises(market.InputError, match=r"num_envs is 31.*consumers\.count"):
        make_envs(31)
    envs = make_envs(3)
    envs.reset(seed=0)
    with pytest.raises(market.InputError, match=r"3 environments, got shape \(2, 10\)"):
        envs.step(np.zeros((2, 10), int))
