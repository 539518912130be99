"""Off-policy estimates in a scenario, where the true values are known."""

from pathlib import Path

import pytest

import market

OVERRIDES = {"consumers.count": 500, "items.count": 12, "site.slate": 3, "steps": 4}


@pytest.mark.slow
def test_study_compares_estimates_with_both_true_values(cli):
    flags = [f"--set={key}={value}" for key, value in OVERRIDES.items()]
    command = "ope", "storefront", "random", "oracle", "random", *flags, "--seeds=3", "--out=s"
    result = cli(*command, "--jobs=1")
    assert result.code == 0, result.err
    assert "oracle is best" in result.out
    assert "Estimates beside the truth" in Path("s/report.html").read_text()

    study = market.read_ope("s")
    rows = study.values.filter(seed=0, estimator="ips")
    scenario = market.load_scenario("storefront", OVERRIDES)
    logger_log = market.run(scenario, "random")
    deployed_log = market.run(scenario, "oracle")
    deployed_ctr = deployed_log.impressions.filter(page=1)["clicked"].mean()
    logger_ctr = logger_log.impressions.filter(page=1)["clicked"].mean()
    assert rows["deployed"][0] == pytest.approx(deployed_ctr)
    assert rows["estimate"][1] == pytest.approx(logger_ctr)
    assert rows["ndcg"][1] == market.offline(logger_log, "random", k=3)["ndcg"][0]
    assert study.summary.filter(estimator="dm")["coverage"].is_null().all()
    assert rows["same_requests"][0] == pytest.approx(rows["deployed"][0], rel=0.2)
    assert cli(*command, "--jobs=1", "--format=csv").out == Path("s/summary.csv").read_text()


@pytest.mark.slow
def test_target_that_is_mostly_fallback_has_no_value(tmp_path):
    # Most visitors have no purchase yet, so `item-cf` has nothing to offer them.
    targets = "item-cf", "oracle", "random"
    options = {"values": OVERRIDES, "seeds": 3, "jobs": 1, "out": tmp_path}
    study = market.ope("storefront", "random", *targets, **options)
    assert set(study.truths.row(0)) == {"item-cf", None}
    assert "item-cf has no value in any run; on the first, fallback chose" in study.verdict
    assert study.winners["winner"][0] == "oracle"
    assert study.winners["picks_winner"][0] is not None


def test_override_of_the_sites_strategy_is_rejected():
    with pytest.raises(market.InputError, match=r"site\.strategy would change nothing"):
        market.ope("storefront", "random", "oracle", values={"site.strategy": "popular"})
