import sys
from pathlib import Path

import numpy as np
import pytest
from polars.testing import assert_frame_equal

import market
from market.experiments.execution import dispatch
from strategies import Scorer
from tests.support import SMALL_FLAGS, load_small_scenario

QUICK_OPTIONS = {"trials": 4, "search_seeds": 3, "seeds": 3, "jobs": 1}
PLUGIN_SOURCE = """
from strategies import Scorer

class Mine(Scorer):
    def __init__(self, level=0):
        self.level = level

    def score(self, history, consumers, rng):
        if {failure}:
            raise ValueError("unstable")
        return rng.random(history.n_items)
"""


class Inert(Scorer):
    """Random slates, whatever `level` is."""

    def __init__(self, level: int = 0):
        self.level = level

    def score(self, history, consumers, rng):
        return rng.random(history.n_items)


class Noisy(Inert):
    """Random slates, of which `level` changes the sample and not the distribution."""

    def score(self, history, consumers, rng):
        return np.random.default_rng([self.level, rng.integers(2**32)]).random(history.n_items)


def tune_exploration(scenario=None, **options):
    """Tune an oracle that explores too much."""
    scenario = scenario or load_small_scenario(steps=2)
    parameters = {"explore": (0, 1)}
    return market.tune_strategy(
        scenario, "oracle,explore=0.9", parameters, **QUICK_OPTIONS | options
    )


def tune_plugin(failure="False", **options):
    Path("mine.py").write_text(PLUGIN_SOURCE.format(failure=failure))
    options = QUICK_OPTIONS | {"out": "t", "report": False} | options
    scenario = load_small_scenario(steps=2)
    return market.tune_strategy(scenario, "mine.py:Mine", {"level": (1, 1000)}, **options)


def count_finished_runs(directory):
    return len(list(Path(directory).glob("*/runs/*/finished.json")))


@pytest.mark.slow
def test_gain_equals_that_of_the_pasted_spec_on_held_out_seeds(cli):
    scenario = load_small_scenario(steps=2, sensitivity={"site.slate": [3, 9]})
    tuning = tune_exploration(scenario, out="t", report=False)
    assert tuning.is_better
    assert tuning.spec == f"oracle,explore={tuning.parameters['oracle.explore']}"
    assert f"Use this spec: {tuning.spec}\n" in tuning.verdict
    specs = ["oracle,explore=0.9", tuning.spec]
    study = market.compare(scenario, specs, seeds=3, jobs=1)
    assert tuning.gain == market.estimate(study.per_seed(specs[1]) - study.per_seed(specs[0]))

    logs = [market.read_log(directory) for directory in Path("t/search/runs").glob("oracle*")]
    slates = {(log.manifest.seed, log.manifest.slate) for log in logs}
    assert sorted(seed for seed, _ in slates) == tuning.search_seeds  # one draw for each seed
    assert len({slate for _, slate in slates}) > 1
    assert not set(tuning.search_seeds) & set(tuning.study.seeds)
    assert len(logs) == tuning.trials["seeds"].sum() < 4 * 3


@pytest.mark.slow
def test_objective_for_which_lower_is_better_is_minimized():
    tuning = tune_exploration(objective="regret")
    assert tuning.parameters["oracle.explore"] == tuning.trials["oracle.explore"].min()
    assert (tuning.gain.high < 0, tuning.is_better) == (True, True)


@pytest.mark.slow
def test_parameter_with_no_effect_has_no_gain():
    scenario = load_small_scenario(steps=2)
    tuning = market.tune_strategy(scenario, Inert, {"level": (1, 1000)}, **QUICK_OPTIONS)
    assert (tuning.gain, tuning.is_better) == ((0, 0, 0), False)
    assert "That shows no gain, so keep Inert." in tuning.verdict
    assert "Use this spec" not in tuning.verdict


@pytest.mark.slow
def test_parameter_that_only_adds_noise_has_no_gain():
    scenario = load_small_scenario(steps=2)
    tuning = market.tune_strategy(scenario, Noisy, {"level": (1, 10**6)}, jobs=1)
    untuned = market.compare(scenario, Noisy, seeds=tuning.search_seeds, jobs=1).per_seed("Noisy")
    assert tuning.trials.filter(state="complete")["mean"].max() > untuned.mean()  # by selection
    assert tuning.gain.low < 0 < tuning.gain.high
    assert not tuning.is_better
    assert "That shows no gain, so keep Noisy." in tuning.verdict


@pytest.mark.slow
def test_result_is_the_same_on_any_worker_count():
    serial, parallel = (tune_exploration(trials=12, jobs=jobs) for jobs in (1, 2))
    assert_frame_equal(serial.trials, parallel.trials, check_exact=True)
    assert serial.verdict == parallel.verdict


@pytest.mark.slow
def test_interrupted_search_resumes_to_the_same_result_in_any_order_of_runs(cli, monkeypatch):
    expected = tune_exploration(trials=12)
    run_on_process_pool = dispatch.run_on_process_pool

    def run_reversed_until_interrupt(jobs, *arguments):
        for result in run_on_process_pool(jobs[::-1], *arguments):
            yield result
            if count_finished_runs("t") == 25:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(dispatch, "run_on_process_pool", run_reversed_until_interrupt)
        with pytest.raises(KeyboardInterrupt):
            tune_exploration(trials=12, out="t")
    resumed = tune_exploration(trials=12, out="t", report=False)
    assert resumed.reused == 25
    for tuning in resumed, market.read_tuning("t"):
        assert_frame_equal(tuning.trials, expected.trials, check_exact=True)
        assert (tuning.gain, tuning.verdict) == (expected.gain, expected.verdict)


@pytest.mark.slow
def test_user_code_is_reused_only_on_resume_and_never_from_before_an_edit(cli):
    tune_plugin()
    run_count = count_finished_runs("t")
    assert tune_plugin(resume=True).reused == run_count
    assert tune_plugin().reused == 0
    with pytest.raises(market.RunError, match=r"no trial gave a value of utility.*unstable"):
        tune_plugin(failure="True", trials=1)
    assert count_finished_runs("t") == 0


def test_trial_with_a_failed_run_cannot_win(cli):
    tuning = tune_plugin(failure="self.level % 2", trials=8, search_seeds=1)
    is_failed = tuning.trials["Mine.level"] % 2 == 1
    assert (tuning.trials["state"] == "no value").equals(is_failed)
    assert tuning.parameters["Mine.level"] % 2 == 0
    assert f"{is_failed.sum()} gave no utility" in tuning.verdict
    assert "ValueError: unstable" in market.read_tuning("t").failures[0]


@pytest.mark.slow
def test_command_prints_the_verdict_and_writes_a_report(cli):
    flags = *SMALL_FLAGS, "--trials", 4, "--search-seeds", 2, "--seeds", "5:7", "--jobs", 1
    ranges = "--param", "explore=0:0.5", "--param", "refresh=1:3"
    result = cli("tune", "yamashita2009", "oracle,explore=0.9", *ranges, *flags)
    assert result.code == 0, result.err
    directory = Path("studies/yamashita2009-tune")
    tuning = market.read_tuning(directory)
    assert tuning.study.seeds == [5, 6, 7]
    assert tuning.verdict in result.out
    (directory / "report.html").unlink()
    assert cli("report", directory, "--metric", "novelty").code == 0
    page = (directory / "report.html").read_text()
    for text in f"Use this spec: {tuning.spec}", "Trials by oracle.refresh", "novelty":
        assert text in page


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trials": 0}, "trials must be an integer from 1"),
        ({"search_seeds": 0}, "search_seeds must be an integer from 1"),
        ({"seeds": 1}, r"two or more for an interval, got \[0\]"),
        ({"seeds": [0, 1024001]}, "the search uses 1024001"),
        ({"window": (1, 99)}, "99"),
        ({"objective": "utilty"}, "did you mean 'utility'"),
        ({"values": {"mf.factors": 2}}, "would change nothing"),
        ({"fresh": True, "resume": True}, "cannot be combined"),
    ],
)
def test_invalid_argument_is_rejected_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(market.InputError, match=message):
        tune_exploration(out=tmp_path / "t", **options)
    assert not (tmp_path / "t").exists()


def test_missing_extra_gives_the_install_command(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    result = cli("tune", "yamashita2009", "user-cf", "--param", "neighbors=5:50")
    assert (result.code, "pip install" in result.err) == (2, True)
