"""The search for the strength of the slate, on known curves of the gain."""

import numpy as np
import pytest

from market.fitting.lift import RELATIVE_TOLERANCE, SEEDS, search_strength


def compute_true_gain(strength):
    """Saturate at about 0.3, and not in the form that the search extrapolates."""
    return 0.06 * np.log1p(4 * strength / (1 + strength / 30))


def run_search(target, relative_noise, noise_seed=0):
    """Return the strength and the number of runs. Each seed has a persistent relative error."""
    errors = np.random.default_rng(noise_seed).normal(0, relative_noise, len(SEEDS))
    seeds = []

    def simulate_gain(strength, seed):
        seeds.append(seed)
        return compute_true_gain(strength) * (1 + errors[SEEDS.index(seed)])

    return search_strength(simulate_gain, target).strength, len(seeds)


@pytest.mark.parametrize("target", [0.002, 0.02, 0.1, 0.2])
def test_search_without_noise_finds_target_in_few_runs(target):
    strength, n_runs = run_search(target, relative_noise=0)
    assert compute_true_gain(strength) == pytest.approx(target, rel=RELATIVE_TOLERANCE)
    assert n_runs <= 8


def test_search_with_noise_adds_seeds_and_seldom_repeats_them():
    results = [run_search(0.02, relative_noise=0.2, noise_seed=seed) for seed in range(100)]
    strengths, run_counts = np.transpose(results)
    errors = compute_true_gain(strengths) / 0.02 - 1
    assert np.sqrt(np.mean(errors**2)) < 1.5 * RELATIVE_TOLERANCE
    n_required_seeds = (0.2 / RELATIVE_TOLERANCE) ** 2
    assert run_counts.mean() < 1.5 * n_required_seeds


def test_search_converges_when_first_seed_is_an_outlier():
    def simulate_gain(strength, seed):
        return compute_true_gain(strength) * (0.25 if seed == SEEDS[0] else 1)

    strength = search_strength(simulate_gain, 0.02).strength
    assert compute_true_gain(strength) == pytest.approx(0.02, rel=2 * RELATIVE_TOLERANCE)


def test_search_rejects_target_above_saturation():
    search = search_strength(lambda strength, seed: compute_true_gain(strength), 0.5)
    assert search.strength is None
    assert search.last_gain == pytest.approx(0.29, abs=0.01)


@pytest.mark.parametrize("gain", [0.0, -0.01])
def test_search_rejects_strategy_without_gain(gain):
    search = search_strength(lambda strength, seed: gain, 0.02)
    assert search.strength is None
    assert search.last_gain == pytest.approx(gain)
