"""The Gymnasium environment reproduces a run, one request at a time."""

import copy
import pickle
import subprocess
import sys
from collections import Counter, namedtuple
from functools import partial

import gymnasium
import numpy as np
import polars as pl
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings

import market
from market.gym import Policy
from tests.generators import scenarios, seeds
from tests.market.gym.support import (
    CART_MARKETS,
    STOREFRONT,
    get_request,
    make_env,
    run_on_every_page,
    sample_action,
)
from tests.support import load_small_scenario

Transition = namedtuple("Transition", "request reward info")


def run_episode(env, observation, act=sample_action):
    """Step from `observation` until the episode terminates, and return the transitions."""
    transitions = []
    terminated = False
    while not terminated:
        request = get_request(observation)
        observation, reward, terminated, _, info = env.step(act(observation))
        transitions.append(Transition(request, reward, info))
    return transitions


def record_observations(env):
    """Run an episode, and return the observations that the agent acted on."""
    observations = []

    def act(observation):
        observations.append(observation)
        return sample_action(observation)

    run_episode(env, env.reset(seed=0)[0], act)
    return observations


def assert_episode_matches_run(scenario, seed, reward_type, action_type="slate"):
    """Compare an episode's events and rewards with a run under `Policy`, and return its log."""
    act = partial(sample_action, action_type=action_type)
    policies = {arm: Policy(act, action=action_type) for arm in scenario.site.arms or [None]}
    expected = run_on_every_page(scenario, policies, seed)
    env = make_env(scenario, reward_type, action=action_type)
    if expected.visits.is_empty():
        with pytest.raises(market.InputError, match="no visits"):
            env.reset(seed=seed)
        return expected
    transitions = run_episode(env, env.reset(seed=seed)[0], act)
    log = env.unwrapped.log
    assert log.complete
    assert log.impressions.equals(expected.impressions)
    assert log.purchases.equals(expected.purchases)

    # Clicks are compared by request, and purchases by visit.
    rewards = Counter()
    for request, reward, _ in transitions:
        rewards[request if reward_type == "clicks" else request[:2]] += reward
    logged = Counter()
    if reward_type == "clicks":
        clicks = log.impressions.filter("clicked")
        logged.update(clicks.select("step", "consumer", pl.col("context").fill_null(-1)).rows())
    else:
        revenue = pl.col("price") * pl.col("quantity")
        amount = pl.col("utility") if reward_type == "utility" else revenue
        purchases = log.purchases.filter(pl.col("step") > 0)
        for step, consumer, value in purchases.select("step", "consumer", amount).rows():
            logged[step, consumer] += value
    assert logged.keys() <= rewards.keys()
    assert rewards.total() == pytest.approx(logged.total())
    if scenario.items.stock is None:
        assert not any(transition.info["correction"] for transition in transitions)
        assert rewards == pytest.approx({key: logged[key] for key in rewards})
    return expected


@pytest.mark.parametrize("reward_type", ["clicks", "revenue", "utility"])
def test_episode_matches_run_for_each_reward(reward_type):
    log = assert_episode_matches_run(STOREFRONT, 1, reward_type)
    assert log.impressions.filter("clicked", placement="product").height > 0
    assert log.impressions["fallback"].any()
    assert len(log.purchases) > 5


@pytest.mark.parametrize("choice", CART_MARKETS)
@pytest.mark.parametrize(
    ("reward_type", "action_type"), [("revenue", "slate"), ("utility", "query")]
)
def test_episode_matches_run_with_cart(choice, reward_type, action_type):
    log = assert_episode_matches_run(CART_MARKETS[choice], 1, reward_type, action_type)
    assert set(log.impressions["placement"]) == {"home", "product", "cart"}


@pytest.mark.parametrize("episode", ["run", "consumer"])
def test_only_cart_observation_has_basket(episode):
    env = make_env(CART_MARKETS["logit"], "revenue", episode=episode)
    observations = record_observations(env)
    carts = [observation for observation in observations if observation["basket"].max() >= 0]
    assert carts == [observation for observation in observations if observation["places"] == 12]
    assert len(carts) > 1
    for cart in carts:
        basket = cart["basket"][cart["basket"] >= 0]
        purchases = env.unwrapped.log.purchases.filter(step=cart["step"], consumer=cart["consumer"])
        assert set(basket) <= set(purchases["item"])
        assert not cart["action_mask"][basket].any()


def test_episode_matches_run_with_queries():
    log = assert_episode_matches_run(STOREFRONT, 1, "clicks", "query")
    assert not log.impressions["fallback"].any()


def test_episode_matches_run_when_items_sell_out_within_step():
    scenario = market.load_scenario(STOREFRONT, {"items.stock": 1, "consumers.count": 200})
    log = assert_episode_matches_run(scenario, 1, "revenue")
    assert log.visits["lost_sales"].sum() > 0


@settings(max_examples=settings().max_examples // 3)
# An agent's slates are shown whole, whereas the arms of a run would be interleaved.
@given(scenarios.filter(lambda scenario: not scenario.site.interleaved), seeds)
def test_episode_matches_run_in_generated_scenarios(scenario, seed):
    assert_episode_matches_run(scenario, seed, "utility")


def test_policy_and_its_rival_serve_same_placements():
    scenario = load_small_scenario("storefront", consumers__count=200, consumers__choice__click=0)
    assert scenario.site.product.strategy == "similar"
    # With no clicks the home page changes nothing, so only the strategy of product pages could.
    logs = [market.run(scenario, strategy) for strategy in (Policy(sample_action), "random")]
    actual, expected = (log.impressions.filter(placement="product") for log in logs)
    assert len(expected) > 100
    assert actual.equals(expected)


def test_strategy_cannot_take_product_pages_from_site_strategy():
    policy = Policy(sample_action)
    policy.serves_every_page = True
    with pytest.raises(market.InputError, match=r"site\.product\.strategy"):
        market.run(load_small_scenario("storefront"), policy)


def test_reward_is_corrected_if_choice_depends_on_other_visitors():
    class FirstShopperOnly:
        def choose(self, world, shoppers, draws):
            return np.where(np.arange(len(shoppers.consumers)) == 0, shoppers.slates[:, 0], -1)

    env = make_env(load_small_scenario(consumers__choice=FirstShopperOnly()), "utility")
    transitions = run_episode(env, env.reset(seed=0)[0])
    assert sum(transition.info["correction"] < 0 for transition in transitions) == 6
    expected = env.unwrapped.log.purchases["utility"].sum()
    assert sum(transition.reward for transition in transitions) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("episode", ["run", "consumer"])
@pytest.mark.parametrize(
    ("scenario", "action_type"),
    [(STOREFRONT, "slate"), (STOREFRONT, "query"), (load_small_scenario("umeda2009-4"), "slate")],
)
def test_env_passes_gymnasium_checks(scenario, action_type, episode):
    env = make_env(scenario, "utility", episode=episode, action=action_type, render_mode=None)
    check_env(env.unwrapped)


@pytest.mark.parametrize("episode", ["run", "consumer"])
def test_action_masks_repeat_observed_mask_for_each_position(episode):
    env = make_env(values={"consumers.prior_ratings": 5}, episode=episode).unwrapped
    mask = env.reset(seed=0)[0]["action_mask"]
    assert not mask.all()
    assert (env.action_masks().reshape(len(env.action_space), -1) == mask).all()


def test_consumer_episode_has_that_consumers_requests_and_recent_items():
    overrides = {"steps": 12, "consumers.purchase_probability": 0.8}
    env = make_env(values=overrides, episode="consumer")
    observations = record_observations(env)
    [consumer] = {observation["consumer"] for observation in observations}
    log = env.unwrapped.log
    assert len(observations) == log.visits.filter(consumer=consumer)["pages"].sum()
    assert log.purchases.filter(consumer=consumer).height > 1
    for observation in observations:
        assert observation in env.observation_space
        for name, table in ("recent_item", log.purchases), ("recent_impression", log.impressions):
            events = table.filter(pl.col("step") < observation["step"], consumer=consumer)
            items = events["item"].to_list()[-10:]
            padding = 10 - len(items)
            assert observation[f"{name}s"].tolist() == [-1] * padding + items
            features = observation[f"{name}_features"]
            assert not features[:padding].any()
            assert np.array_equal(features[padding:], observation["item_features"][items])


def test_consumer_who_never_visits_has_one_empty_request():
    env = make_env(
        values={"consumers.purchase_probability": 0, "consumers.browse_probability": 0},
        episode="consumer",
    )
    observation, _ = env.reset(seed=0)
    assert observation["places"] == 0
    [transition] = run_episode(env, observation)
    assert transition.reward == 0


def test_step_rejects_invalid_action_and_replaces_ineligible_or_repeated_items():
    env = make_env(load_small_scenario(site__slate=4, consumers__prior_ratings=5), "utility")
    mask = env.reset(seed=0)[0]["action_mask"]
    owned_item = np.flatnonzero(mask == 0)[0]
    first_item, second_item = np.flatnonzero(mask)[:2]
    invalid_actions = ([1, 2, 3, 40], "from 0 to 39"), ([0.5] * 4, "integer"), ([1], "needs 4")
    for action, message in invalid_actions:
        with pytest.raises(market.InputError, match=message):
            env.step(action)
    observation, *_, info = env.step([owned_item, first_item, first_item, second_item])
    assert info["replaced"] == 2
    assert info["slate"][[1, 3]].tolist() == [first_item, second_item]
    assert mask[info["slate"]].all()
    run_episode(env, observation)
    first_slate = env.unwrapped.log.impressions.head(4)
    assert first_slate["item"].to_list() == info["slate"].tolist()
    assert first_slate["fallback"].to_list() == [True, False, True, False]
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([1, 2, 3, 4])


@pytest.mark.parametrize("copy_env", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("episode", ["run", "consumer"])
@pytest.mark.parametrize(
    ("scenario", "key"), [(STOREFRONT, "context"), (CART_MARKETS["logit"], "basket")]
)
def test_copy_during_visit_reproduces_episode(copy_env, episode, scenario, key):
    overrides = {"consumers.purchase_probability": 0.8}
    env = make_env(scenario, "revenue", values=overrides, episode=episode).unwrapped
    observation, _ = env.reset(seed=2)
    while observation[key][0] == -1 or observation["step"] < 2:
        observation, *_ = env.step(sample_action(observation))
    env_copy = copy_env(env)
    actual = [(request, reward) for request, reward, _ in run_episode(env_copy, observation)]
    expected = [(request, reward) for request, reward, _ in run_episode(env, observation)]
    assert actual == expected
    assert env_copy.log.impressions.equals(env.log.impressions)


def test_vector_env_of_separate_runs_resets_automatically():
    envs = gymnasium.make_vec("market.gym:Market-v0", 2, scenario=STOREFRONT, values={"steps": 1})
    envs.action_space.seed(0)
    observations, _ = envs.reset(seed=0)
    assert not np.array_equal(*observations["item_features"])
    episode_counts = np.zeros(2, int)
    for _ in range(60):
        observations, _, terminated, _, _ = envs.step(envs.action_space.sample())
        assert observations in envs.observation_space
        episode_counts += terminated
    assert episode_counts.min() >= 1


FORKED_WORKER_SCRIPT = """
import gymnasium, market, market.gym.task

def step_forked_env():
    envs = gymnasium.make_vec("market.gym:Market-v0", 1, "async", {"context": "fork"})
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    envs.close()
    print("stepped", flush=True)

step_forked_env()
market.run("storefront", "none", values={"steps": 1})
market.gym.task.POLARS_TIMEOUT_SECONDS = 0.2
step_forked_env()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.slow
def test_forked_worker_steps_or_reports_polars_deadlock():
    command = [sys.executable, "-c", FORKED_WORKER_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stdout == "stepped\n"
    assert '{"context": "spawn"}' in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(("options", "is_same_market"), [({"market_seed": 4}, True), ({}, False)])
def test_market_seed_fixes_market_across_episodes(options, is_same_market):
    env = make_env(**options)
    features = [env.reset(seed=seed)[0]["item_features"] for seed in (4, None)]
    assert np.array_equal(*features) == is_same_market


def test_saved_episode_has_metrics_that_match_rewards(tmp_path):
    env = make_env()
    transitions = run_episode(env, env.reset(seed=0, options={"out": tmp_path})[0])
    click_count = market.metrics(tmp_path, "clicks")["value"].sum()
    assert click_count == sum(transition.reward for transition in transitions)
    assert click_count == sum(transition.info["clicked"].sum() for transition in transitions)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": "clicks"}, "choice.kind"),
        ({"reward": "revenue"}, "prices"),
        ({"reward": "fun"}, "reward must be"),
        ({"action": "query"}, "items.feature_noise"),
        ({"action": "vector"}, "action must be"),
        ({"episode": "visit"}, "episode must be"),
    ],
)
def test_unsupported_option_is_rejected(options, message):
    with pytest.raises(market.InputError, match=message):
        make_env(load_small_scenario(), **{"reward": "utility"} | options)
