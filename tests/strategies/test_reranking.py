"""The `Reranker` base class, and the `diverse` strategy."""

import numpy as np
import pytest

import market
from strategies import Diverse, Ease, Fair, InputError, Popular, Reranker, RunSize, create
from tests.support import (
    SMALL_FLAGS,
    assert_same_events,
    load_small_scenario,
    make_history,
    make_rng,
)

PLUGIN_SOURCE = """
import numpy as np
from strategies import Scorer

open("imported", "w").close()

class LowestIds(Scorer):
    def score(self, history, consumers, rng):
        return -np.arange(history.n_items)
"""
CODE_BASE_SPEC = "diverse,base=mine.py:LowestIds"


@pytest.mark.parametrize(("weight", "expected"), [(0, [0, 1, 2, -1]), (0.5, [0, 2, 1, -1])])
def test_diverse_demotes_item_with_same_buyers(weight, expected):
    history = make_history([{0, 1}] * 3 + [{0}] + [{2}] * 2 + [set()])
    strategy = Diverse(base=Popular(), weight=weight)
    assert strategy.recommend(history, np.array([6]), 4, make_rng()).tolist() == [expected]


def test_base_in_scenario_file_cannot_import_code(cli, tmp_path):
    (tmp_path / "plugin.py").write_text("open('imported', 'w').close()")
    text = market.scenario_text("umeda2009-4") + 'diverse = { base = "plugin.py:Plugin" }\n'
    (tmp_path / "untrusted.toml").write_text(text)
    result = cli("run", "untrusted.toml", "--strategy", "diverse")
    assert result.code == 2
    assert "not a registered name" in result.err
    assert not (tmp_path / "imported").exists()


def test_reranker_memory_needs_count_base_once():
    size = RunSize(consumers=100, items=50, visitors=10, slate=5, purchases=300, item_pairs=900)
    base_needs = Ease().memory_needs(size)
    assert Reranker(base="ease").memory_needs(size) == base_needs
    assert Diverse(base="ease").memory_needs(size) == base_needs
    assert Fair(base="ease").memory_needs(size) == {**base_needs, **size.impressions_read}
    assert Fair(base="mf").memory_needs(size) == create("mf").memory_needs(size)


def test_parameter_of_reranker_subclass_is_validated():
    class Excluding(Reranker):
        def __init__(self, base: str = "popular", exclude: int = 0):
            super().__init__(base=base)

        def recommend(self, history, consumers, k, rng):
            return self.ranker.recommend(history, consumers, k, rng)

    with pytest.raises(InputError, match="exclude must be an integer, got 'Christmas'"):
        create(Excluding, exclude="Christmas")


def test_reranker_that_skips_base_constructor_is_rejected():
    class Uninitialized(Diverse):
        def __init__(self, base: str = "popular"):
            self.base = base

    with pytest.raises(InputError, match=r"must call super\(\).__init__\(base=base\)"):
        market.run(load_small_scenario(), Uninitialized)


def test_base_on_command_line_can_be_code(cli, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    result = cli("run", "yamashita2009", "--strategy", CODE_BASE_SPEC, *SMALL_FLAGS, "--out", "run")
    assert result.code == 0, result.err
    assert set(market.read_log("run").impressions.filter(step=2)["item"]) == {1}
    assert cli("verify", "run", "--strategy", CODE_BASE_SPEC).code == 0
    assert cli("offline", "run", CODE_BASE_SPEC).code == 0
    assert cli("check", CODE_BASE_SPEC, "--examples", 3).code == 0

    (tmp_path / "imported").unlink()
    assert "pass the strategy again" in cli("verify", "run").err
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_study_reruns_edited_base(cli, tmp_path):
    for source, expected in (PLUGIN_SOURCE, 0), (PLUGIN_SOURCE.replace("-np", "np"), 39):
        (tmp_path / "mine.py").write_text(source)
        market.compare(load_small_scenario(), CODE_BASE_SPEC, seeds=1, jobs=1, out="study")
        (directory,) = tmp_path.glob("study/runs/diverse-*")
        assert market.read_log(directory).impressions["item"][0] == expected


def test_override_of_base_cannot_import_code(cli, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    with pytest.raises(InputError, match="must be a registered name"):
        market.run(load_small_scenario(), "diverse", values={"diverse.base": "mine.py:LowestIds"})
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize(
    "spec", ["diverse,weight=0", "fair,base=user-cf,floor=0", "blend,weight=1"]
)
def test_component_gets_scenario_defaults_and_overrides(spec):
    scenario = load_small_scenario("marketplace", sellers__count=4)
    overrides = {"user-cf.neighbors": 1}
    with_default = market.run(market.load_scenario(scenario, overrides), spec)
    assert not with_default.impressions.equals(market.run(scenario, spec).impressions)
    assert_same_events(market.run(scenario, spec, values=overrides), with_default)


def test_study_varies_parameter_of_base():
    vary = {"user-cf.neighbors": [1, 20]}
    scenario = load_small_scenario(steps=15)
    study = market.compare(scenario, ["diverse", "user-cf"], vary=vary, seeds=1, jobs=1)
    assert study.per_seed("user-cf,neighbors=1") != study.per_seed("user-cf,neighbors=20")
    for count in 1, 20:
        expected = market.run(scenario, "diverse", values={"user-cf.neighbors": count})
        assert study.log(f"diverse,user-cf.neighbors={count}", 0).purchases.equals(
            expected.purchases
        )


def test_default_base_that_names_its_owner_does_not_recurse():
    log = market.run(load_small_scenario(), "diverse", values={"diverse.base": "diverse"})
    assert log.complete
