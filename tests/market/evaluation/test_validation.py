import io

import numpy as np
import polars as pl
import pytest

import market
import strategies
from tests.market.fitting.experiments import (
    fit_rating_experiment,
    generate_rating_experiment,
    import_clicks,
    import_orders,
    run_small_storefront,
)

pytestmark = pytest.mark.slow

STRATEGIES = ["random", "popular", "popular,by=rating", "user-cf", "item-cf", "mf", "ease"]


class FirstItems(strategies.Scorer):
    def score(self, history, consumers, rng):
        return -np.array(history.item_labels, float)


@pytest.fixture(scope="module")
def experiment():
    return market.import_history(generate_rating_experiment().randomized, randomized=True)


@pytest.fixture(scope="module")
def click_shop():
    return market.fit(import_orders(run_small_storefront(), 25))


def test_market_orders_strategies_as_experiment_does(experiment):
    validation = market.validate_market(fit_rating_experiment(), experiment, STRATEGIES, k=20)
    agreement = validation.agreement.row(0, named=True)
    assert validation.separated_pairs >= 10
    assert agreement["correct_share"] >= 0.9
    assert agreement["winner_share"] >= 0.85
    random = validation.gains.row(0, named=True)
    assert random["low"] < 0 < random["high"]
    assert not validation.is_in_sample


def test_observed_gain_recovers_planted_effect():
    ratings = generate_rating_experiment().randomized
    planted = ratings.with_columns(rating=pl.col("user") % 3 + 2 * (pl.col("item") < 40) + 1)
    log = market.import_history(planted, randomized=True)
    row = market.validate_market(fit_rating_experiment(), log, [FirstItems], k=20).gains.row(0)
    assert row[1] == pytest.approx(2 * (1 - 40 / 200), abs=0.05)


def test_unmeasurable_strategies_have_reasons_and_no_figures(experiment):
    specs = ["none", "popular+mf@3", "oracle", "popular", "mf"]
    validation = market.validate_market(fit_rating_experiment(), experiment, specs)
    assert validation.gains["observed"].is_null().to_list() == [True, True, False, False, False]
    assert validation.gains["reason"].count() == 2
    assert validation.separated_pairs <= 1  # the oracle has no offline score
    small = market.import_history(generate_rating_experiment().randomized[:60], randomized=True)
    gains = market.validate_market(fit_rating_experiment(), small, ["popular"]).gains
    assert "raise k" in gains["reason"][0]


def test_experiment_that_was_fitted_is_recognized(experiment):
    history, randomized = generate_rating_experiment()
    copy = market.import_history(randomized.reverse(), randomized=True, name="copy")
    shop = market.fit(history, exposures=experiment)
    assert market.validate_market(shop, copy, ["popular"]).is_in_sample


def test_steps_whose_purchases_are_in_history_are_excluded(click_shop):
    log = run_small_storefront()
    specs = ["random", "popular", "mf"]
    from_run = market.validate_market(click_shop, log, specs)
    from_import = market.validate_market(click_shop, import_clicks(log), specs)
    later_count = len(log.impressions.filter(pl.col("step") > 25))
    assert 0.9 * later_count < from_run.exposure_count <= later_count
    assert from_import.gains["observed"].to_list() == pytest.approx(from_run.gains["observed"])
    assert from_run.agreement["winner"][0] == "mf"
    assert from_run.agreement["error"].is_null().all()  # the market has no model of clicks


def test_invalid_arguments_are_rejected_with_cause(click_shop, experiment):
    log = run_small_storefront()
    unweighted = import_clicks(log, propensity=pl.lit(1.0))
    cases = {
        "not a fitted market": ("storefront", log),
        "holds no exposures": (click_shop, import_orders(log, 25)),
        "the market has none": (click_shop, experiment),
        "every propensity is 1": (click_shop, unweighted),
        "ends before the experiment": (market.fit(log), log),
    }
    for message, arguments in cases.items():
        with pytest.raises(market.InputError, match=message):
            market.validate_market(*arguments, ["popular"])


def test_gains_have_the_labels_of_a_dict(experiment):
    strategies = {"bestsellers": "popular", 1: "random"}
    gains = market.validate_market(fit_rating_experiment(), experiment, strategies).gains
    assert gains["strategy"].to_list() == ["bestsellers", "random"]


def test_commands_import_fit_and_validate(cli, tmp_path):
    def run_command(line):
        result = cli(*line.split())
        assert result.code == 0, result.err
        return result.out

    history, randomized = generate_rating_experiment()
    randomized.write_csv("randomized.csv")
    market.fit(history, "shop.toml")
    run_command("import randomized.csv --randomized --out experiment")
    command = "validate shop.toml experiment random popular ease --k 20"
    table = pl.read_csv(io.StringIO(run_command(f"{command} --format csv")))
    assert table["strategy"].to_list() == ["random", "popular", "ease"]
    assert not (tmp_path / "validation.html").exists()
    assert "of them correctly" in run_command(command)
    assert "Predictions and the experiment" in (tmp_path / "validation.html").read_text("utf-8")
