"""Requests per second for an agent that controls the site, against SARDINE, and for a bandit."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measurement import Overrides, measure_call, print_header, print_row, run_with_log

SLATE_SIZE = 10
ITEM_COUNT = 1000
# Open Bandit Pipeline's LinUCB on 1,000 items, measured separately because it requires PyTorch.
OBP_REQUESTS_PER_SECOND = 143

# SARDINE's task is one page of 10 from 1,000 items, any of which may be shown again.
ONE_PAGE = {"site": {"slate": SLATE_SIZE}, "consumers.repeats": True}
MARKETS = {"one page": ONE_PAGE, "`storefront`": {}}
ENV_COUNT = 256
# As in SARDINE, each environment's consumer visits at every step.
EVERY_STEP = ONE_PAGE | {"consumers.purchase_probability": 1, "consumers.browse_probability": 0}


def main() -> None:
    print_header("Work", "Requests a second", "Peer", "Times its rate")
    run_sardine = partial(run_gymnasium, "sardine:sardine/SlateTopK-Bored-v0")
    sardine_rate = measure_rate(run_sardine, 5000, request_count=5000)
    print_row("SARDINE", f"{sardine_rate:,.0f}", "", "")
    for name, overrides in MARKETS.items():
        run_env = partial(run_gymnasium, "market.gym:Market-v0", reward="clicks", values=overrides)
        rate = measure_rate(run_env, 10_000, request_count=10_000)
        print_rate(f"Gymnasium, {name}", rate, "SARDINE", sardine_rate)
        rate = measure_rate(partial(run_rounds, overrides), 60)
        print_rate(f"`requests` and `answer`, {name}", rate, "SARDINE", sardine_rate)
    for name, overrides in {"one page at every step": EVERY_STEP, **MARKETS}.items():
        rate = measure_rate(partial(run_vector_env, overrides), 600)
        print_rate(f"{ENV_COUNT} environments, {name}", rate, "SARDINE", sardine_rate)
    # The visits do not depend on the slates, so any strategy gives the request count.
    rate = measure_rate(run_linucb, 60, request_count=run_rounds(ONE_PAGE, 60))
    print_rate("`linucb`, one page", rate, "Open Bandit Pipeline", OBP_REQUESTS_PER_SECOND)


def print_rate(name: str, rate: float, peer: str, peer_rate: float) -> None:
    print_row(name, f"{rate:,.0f}", peer, f"{rate / peer_rate:.3g}")


def measure_rate(
    workload: Callable[[int], Any], size: int, request_count: int | None = None
) -> float:
    """Return the requests per second of `workload(size)`, which by default returns their count."""
    request_count = request_count or workload(size)
    cost = measure_call(partial(workload, size), partial(workload, size // 10), repeats=3)
    return request_count / cost.seconds


def generate_slates(count: int) -> np.ndarray:
    """Return `(count, SLATE_SIZE)` item ids, sampled in advance so only the simulator is timed."""
    rng = np.random.default_rng(7)
    starts = rng.integers(ITEM_COUNT, size=(count, 1))
    strides = rng.integers(1, 100, (count, 1))
    return (starts + strides * np.arange(SLATE_SIZE)) % ITEM_COUNT


def run_gymnasium(env_id: str, request_count: int, **options: Any) -> int:
    import gymnasium

    env = gymnasium.make(env_id, **options)
    env.reset(seed=7)
    for action in generate_slates(request_count):
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    return request_count


def run_vector_env(overrides: Overrides, step_count: int) -> int:
    """Return the number of requests served, which excludes environments with no request."""
    import gymnasium

    envs = gymnasium.make_vec(
        "market.gym:Market-v0", ENV_COUNT, reward="clicks", episode="consumer", values=overrides
    )
    observations, _ = envs.reset(seed=7)
    request_count = 0
    for actions in generate_slates(step_count * ENV_COUNT).reshape(step_count, ENV_COUNT, -1):
        request_count += np.count_nonzero(observations["places"])
        observations, *_ = envs.step(actions)
    return request_count


def run_rounds(overrides: Overrides, steps: int) -> int:
    """Answer with fixed slates if every item is eligible, or else with those of `random`."""
    import market
    import strategies

    simulation = market.Simulation("storefront", seed=7, values=overrides | {"steps": steps})
    fixed_slates = generate_slates(2000)
    strategy = strategies.Random()
    request_count = 0
    while (requests := simulation.requests()) is not None:
        history = requests.history
        consumers = requests.consumers
        if history.eligibility.repeats:
            simulation.answer(fixed_slates[: len(consumers)])
        else:
            simulation.answer(strategy.recommend(history, consumers, requests.k, requests.rng))
        request_count += len(consumers)
    return request_count


def run_linucb(steps: int) -> None:
    run_with_log("storefront", "linucb", **ONE_PAGE, steps=steps)
