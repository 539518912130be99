"""The accuracy of the memory estimate, the detection of the limit, and the advice in errors."""

import subprocess
import sys
from pathlib import Path

import pytest

import market
from market.model.choice.basic import FirstChoice
from market.simulation.run_config import build_run_config
from strategies import Random, memory
from tests.support import SMALL_FLAGS, SMALL_OVERRIDES

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

PEAK_MEMORY_SCRIPT = """
import market, re
market.run("yamashita2009", {strategy!r}, values={overrides!r}, out="run")
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""
OVERSIZED_STRATEGY_SOURCE = """
import numpy as np, strategies

class Oversized(strategies.Random):
    def score(self, history, consumers, rng):
        return np.ones(2**58)
"""


@pytest.fixture
def mock_cgroup(tmp_path, monkeypatch):
    """Return a function that mocks this process's control group with the contents of `files`."""

    def write_files(files, membership="0::/"):
        root = tmp_path / "cgroup"
        for name, text in (files | {"membership": membership}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        monkeypatch.setattr(memory, "CGROUP_ROOT", root)
        monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", root / "membership")

    return write_files


def make_overrides(n_consumers, n_items, extra):
    return {"steps": 1, "consumers.count": n_consumers, "items.count": n_items} | extra


def estimate_memory(strategy, overrides):
    return build_run_config("yamashita2009", strategy, overrides).estimate_memory()


@linux_only
@pytest.mark.parametrize(
    ("strategy", "overrides"),
    [
        ("random", make_overrides(2, 15_000, {"taste.dimensions": 1000})),
        ("random", make_overrides(30_000, 1000, {"dynamics.boredom.kinds": 1000})),
        ("item-cf", make_overrides(1000, 12_000, {"consumers.prior_ratings": 200})),
    ],
)
@pytest.mark.slow
def test_estimate_is_within_factor_of_two(tmp_path, strategy, overrides):
    script = PEAK_MEMORY_SCRIPT.format(strategy=strategy, overrides=overrides)
    peak_bytes = 1024 * int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert peak_bytes / 2 < estimate_memory(strategy, overrides).total_bytes < peak_bytes * 2


def test_estimate_covers_peak_before_last_step():
    class EarlyPeak(Random):
        def memory_needs(self, size):
            return {"steps": 10**9 if size.steps < 50 else 0}

    assert estimate_memory(EarlyPeak, {}).total_bytes > 10**9


def test_estimate_includes_choice_of_segment_that_arrives_during_run():
    class LargeChoice(FirstChoice):
        def memory_needs(self, size):
            return {"consumers.count": 10**9}

    overrides = {"consumers.segments.new": {"per_step": 1, "choice": LargeChoice()}}
    assert estimate_memory("random", overrides).total_bytes > 10**9


def test_estimate_includes_linear_terms_of_each_strategy():
    overrides = make_overrides(30, 40, {"steps": 6})
    single = estimate_memory("random", overrides).requirements
    double = estimate_memory("random+random@4", overrides).requirements
    assert double["items.count"] - single["items.count"] == 32 * 30 * 40
    purchases_key = "steps or consumers.count"
    assert double[purchases_key] - single[purchases_key] == 70 * 30 * 3


@pytest.mark.parametrize(
    ("key", "n_rows"), [("items.feature_noise", 30 + 40), ("consumers.feature_noise", 30)]
)
def test_estimate_includes_features(key, n_rows):
    overrides = make_overrides(30, 40, {"taste.dimensions": 1000})
    baseline = estimate_memory("random", overrides).total_bytes
    with_features = estimate_memory("random", overrides | {key: 0}).total_bytes
    assert with_features - baseline >= 2 * 8 * 1000 * n_rows  # two float64 matrices


def test_strategy_is_estimated_only_for_steps_that_it_serves():
    def estimate_bytes(strategy):
        return estimate_memory(strategy, {"items.count": 30_000, "steps": 500}).total_bytes

    assert estimate_bytes("item-cf+random@10") < 0.5 * estimate_bytes("item-cf")
    first_stage_bytes = estimate_bytes("random+random@10") - estimate_bytes("random")
    expected = estimate_bytes("item-cf") + first_stage_bytes
    assert estimate_bytes("random+item-cf@10") == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(
    ("strategy", "n_consumers", "n_items", "extra", "key"),
    [
        ("random", 500, 5_000_000, {"taste.dimensions": 1000}, "taste.dimensions or items"),
        ("random", 200_000, 1000, {"dynamics.boredom.kinds": 1000}, "dynamics.boredom.kinds"),
        ("item-cf", 4500, 30_000, {"consumers.prior_ratings": 200}, "item-cf.neighbors"),
        ("diverse,base=item-cf", 4500, 30_000, {"consumers.prior_ratings": 200}, "item-cf"),
        ("blend", 4500, 30_000, {"consumers.prior_ratings": 200}, "item-cf.neighbors"),
        ("ease", 1000, 10_000, {"consumers.prior_ratings": 50}, "items.count"),
        ("mf,factors=50", 2000, 100_000, {"consumers.prior_ratings": 100}, "mf.factors"),
        ("implicit,factors=1000", 200_000, 100, {}, "implicit.factors"),
    ],
)
def test_run_above_limit_is_rejected_with_key(
    mock_cgroup, strategy, n_consumers, n_items, extra, key
):
    mock_cgroup({"memory.max": 10**9})
    overrides = make_overrides(n_consumers, n_items, extra)
    with pytest.raises(market.InputError, match=rf"the limit is 1\.0 GB; lower {key}"):
        market.Simulation("yamashita2009", strategy, values=overrides)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/", {"memory.max": 10**8}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 10**8}),
        ("3:cpu:/\n4:memory:/hidden/by/docker", {"memory/memory.limit_in_bytes": 10**8}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": 10**8, "memory.max": 10**9}),
    ],
)
def test_limit_is_minimum_over_enclosing_cgroups(mock_cgroup, membership, files):
    mock_cgroup(files, membership)
    assert memory.get_memory_limit() == 10**8


@linux_only
@pytest.mark.slow
def test_limit_respects_ulimit(tmp_path, monkeypatch):
    for name in "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS":  # each thread reserves address space
        monkeypatch.setenv(name, "1")
    command = ["sh", "-c", 'ulimit -v 5000000; exec "$@"', "sh", sys.executable, "-m", "market"]
    arguments = ["run", "umeda2009-2", "--set", "consumers.count=2000000"]
    result = subprocess.run([*command, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert float(result.stderr.partition("the limit is ")[2].split()[0]) < 5.12


def test_plugin_requirement_limits_concurrent_runs(mock_cgroup):
    class LargeCache(Random):
        def memory_needs(self, size):
            return {"LargeCache.size": 1e7 * size.items}

    mock_cgroup({"memory.max": 1_500_000_000})
    estimate = estimate_memory(LargeCache, SMALL_OVERRIDES)
    assert estimate.count_concurrent_runs() == 2
    assert estimate.advice == "lower LargeCache.size"


def test_memory_error_in_strategy_names_strategy_and_key(cli):
    Path("oversized.py").write_text(OVERSIZED_STRATEGY_SOURCE)
    result = cli("run", "yamashita2009", *SMALL_FLAGS, "--strategy", "oversized.py:Oversized")
    assert result.code == 1
    assert "error: out of memory (step 1: strategy oversized.py:Oversized: " in result.err
    assert "File" not in result.err
    assert "); lower items.count" in result.err


def test_memory_error_in_taste_names_key():
    class OversizedTaste:
        def draw(self, n_consumers, n_items, draws):
            raise MemoryError

    overrides = SMALL_OVERRIDES | {"taste": OversizedTaste(), "items.count": 10**5}
    with pytest.raises(market.RunError, match=r"^out of memory; lower items\.count$"):
        market.run("yamashita2009", values=overrides)
