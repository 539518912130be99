import pytest

import market
from market.config.bundled import chaney2018
from strategies import Schedule
from tests.support import load_small_scenario


@pytest.mark.slow
def test_chaney_verdicts_are_as_pinned_in_a_short_run(monkeypatch, tmp_path):
    monkeypatch.setattr(chaney2018, "STEPS", 12)
    monkeypatch.setattr(chaney2018, "WARMUP_STEPS", {"repeated": 2, "single": 6})
    monkeypatch.setattr(chaney2018, "READINGS", {"random places": False})
    reproduction = chaney2018.reproduce(tmp_path, seeds=3, jobs=1, report=False)
    verdicts = [(claim.name, claim.verdict) for claim in reproduction.claims]
    assert verdicts == [("C1", "holds"), ("C2", "holds"), ("C3", "holds")]


@pytest.mark.parametrize(
    ("retrain", "expected_launch_steps"), [(True, {0, 1, 2, 3, 4, 5}), (False, {0, 1, 2, 3})]
)
def test_interleaver_alternates_new_and_trained_items(retrain, expected_launch_steps):
    scenario = load_small_scenario(site__slate=8, dynamics={"launches": market.Launches(rate=4)})
    strategy = Schedule.of(
        chaney2018.NewItemInterleaver,
        base="oracle",
        warmup_steps=3,
        retrain=retrain,
        alternate=True,
    )
    log = market.run(scenario, strategy)
    impressions = log.impressions.join(log.items, "item")
    assert set(impressions.filter(step=3)["launched"]) == {3}
    last_impressions = impressions.filter(step=6)
    is_even_rank = last_impressions["rank"] % 2 == 0
    assert set(last_impressions.filter(is_even_rank)["launched"]) == {6}
    assert set(last_impressions.filter(~is_even_rank)["launched"]) == expected_launch_steps
