"""What any release saved still opens, whole. Add a directory for a new format; rewrite none."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import market
from market.experiments.loading import open_results
from market.experiments.result import get_result
from market.log.migrations import list_stored_tables
from market.simulation.histories import HistoryReplay
from tests.support import SAVED_DIRECTORY, get_metric_series

FORMATS = sorted(SAVED_DIRECTORY.glob("format-*"))


def select_formats(formats):
    return pytest.mark.parametrize("saved", formats, indirect=True, ids=lambda path: path.name)


@pytest.fixture(params=FORMATS, ids=lambda directory: directory.name, autouse=True)
def saved(request, cli):
    """Copy the fixtures to the working directory, since reports are written beside their input.

    A format's directory may lack the kinds of file that it left unchanged.
    """
    formats = FORMATS[: FORMATS.index(request.param) + 1]
    newest = {path.name: path for directory in formats for path in directory.iterdir()}
    for name, path in newest.items():
        (shutil.copytree if path.is_dir() else shutil.copy)(path, name)


@pytest.mark.parametrize("directory", ["run", "history"])
def test_log_keeps_every_row_and_column(directory):
    log = market.read_log(directory)
    assert log.complete and len(log.purchases)
    for table in list_stored_tables(log.manifest):
        expected = pl.read_parquet(f"{directory}/{table}/*.parquet")
        assert_frame_equal(log.scan(table).collect().select(expected.columns), expected)
    assert market.metrics(log, "all")["value"].is_not_null().any()


def test_run_is_repeated_with_strategy_defaults_of_its_release():
    # The events cannot be compared, because their last digits depend on the processor.
    assert not any(change.startswith("user-cf.") for change in market.verify("run").changes)


@select_formats(FORMATS[:1])
def test_verify_ignores_columns_that_a_format_lacks():
    assert "propensity" not in str(market.verify("run"))


def test_run_has_pages_and_revenue():
    log = market.read_log("run")
    assert log.visits["pages"].sum() == sum(get_metric_series(log, "pages")) >= len(log.visits)
    assert set(log.impressions.filter(page=1)["placement"]) == {"home"}
    purchases = log.purchases.filter(pl.col("step") > 0).join(log.items, "item", suffix="_listed")
    assert sum(get_metric_series(log, "revenue")) == pytest.approx(purchases["price_listed"].sum())
    assert sum(get_metric_series(log, "units")) == len(purchases)


@select_formats(FORMATS[1:])
def test_run_has_clicks_propensities_and_sellers():
    log = market.read_log("run")
    assert sum(get_metric_series(log, "clicks")) == log.impressions["clicked"].sum() > 0
    assert log.impressions.filter(placement="product")["context"].count()
    assert log.impressions["propensity"].count()
    assert get_metric_series(log, "active_sellers")[0] == 3


@select_formats(FORMATS[1:])
def test_off_policy_study_reproduces_its_summary(cli):
    columns = ["strategy", "estimator", "estimate", "bias", "error"]
    expected = pl.read_csv("ope/summary.csv", columns=columns)
    assert_frame_equal(market.read_ope("ope").summary.select(expected.columns), expected)
    assert cli("report", "ope").code == 0


@select_formats(FORMATS[2:])
def test_fitted_run_has_prior_steps_features_segments_and_private_labels():
    assert not market.read_log("fitted-run").consumers["label"].count()
    log = market.restore_labels("fitted-run", "shop.toml")
    history = HistoryReplay(log).advance_to(1)
    assert set(history.consumer_labels) - {None} == set(
        market.read_log("history").consumers["label"]
    )
    assert set(log.consumers["history_segment"].drop_nulls()) == {"basic", "gold"}
    assert history.steps.min() < history.steps.max() == 0
    assert len(history.item_features) == history.n_items


def test_study_reproduces_its_summary():
    study = market.read_study("study")
    expected = pl.read_csv("study/summary.csv")
    columns = ["strategy", "metric", "mean", "low", "difference", "verdict"]
    assert_frame_equal(study.summary.select(columns), expected.select(columns))
    assert_frame_equal(study.metrics("utility"), study.results.filter(metric="utility"))


def test_study_with_trials_keeps_every_value_and_has_a_report(cli):
    study = market.read_study("trials")
    expected = pl.read_csv("trials/summary.csv")
    columns = ["strategy", "metric", "mean", "low", "difference", "verdict"]
    assert_frame_equal(study.summary.select(columns), expected.select(columns))
    [(name, trial)] = study.trials.items()
    assert name == "oracle.explore=1.0"
    values = pl.concat([study.results, trial.results])["value"]
    assert values.equals(pl.read_parquet("trials/values.parquet")["value"])
    assert_frame_equal(trial.metrics("utility"), trial.results.filter(metric="utility"))
    assert cli("report", "trials").code == 0
    assert f"With {name}: " in Path("trials/report.html").read_text()


@select_formats(FORMATS[2:])
def test_study_keeps_its_draws():
    study = market.read_study("study")
    slates = [study.log("popular", seed).manifest.slate for seed in study.seeds]
    assert study.assumptions["site.slate"].to_list() == slates
    columns = ["gain", "gain_low", "probability_best"]
    expected = pl.read_csv("study/summary.csv", columns=columns)
    assert_frame_equal(study.summary.select(columns), expected)


@select_formats(FORMATS[2:])
def test_tuning_keeps_its_trials_and_gain(cli):
    tuning = market.read_tuning("tuning")
    assert_frame_equal(tuning.trials, pl.read_parquet("tuning/values.parquet"))
    expected = pl.read_csv("tuning/summary.csv").filter(strategy="tuned", metric="utility")
    assert tuning.gain.mean == pytest.approx(expected["difference"].item())
    assert cli("report", "tuning").code == 0


@select_formats(FORMATS[2:])
def test_reproduction_keeps_its_verdicts(cli):
    assert_frame_equal(
        open_results("reproduction").summary, pl.read_parquet("reproduction/values.parquet")
    )
    assert cli("report", "reproduction").code == 0


def test_ab_test_has_estimates():
    longest_tests = market.read_abtest("abtest").summary.filter(length=pl.col("length").max())
    assert longest_tests["estimate"].count() == len(longest_tests) > 0


def test_fitted_market_continues_its_history():
    log = market.run("shop.toml", "user-cf", values={"steps": 3})
    assert len(log.purchases.filter(step=0)) == len(market.read_log("history").purchases)
    assert log.purchases["step"].max() == 3
    assert market.fit_check("shop.toml").verdict


@pytest.mark.slow
def test_study_in_the_current_format_keeps_the_fit_check_of_any_format():
    market.compare("shop.toml", "popular", values={"steps": 2}, seeds=1, jobs=1, out="new")
    # Release 0.2.0 copied the check into a study or a log without migrating it.
    with np.load("shop.npz") as arrays:
        stored_check = json.loads(arrays["outline"].tobytes())["check"]
    run_directory = next(Path("new/runs").glob("popular-*"))
    for path in Path("new/study.json"), run_directory / "run.json":
        definition = json.loads(path.read_text())
        definition["details"]["fit"] = stored_check
        path.write_text(json.dumps(definition))

    expected = market.fit_check("shop.toml").measures
    assert_frame_equal(get_result(market.read_study("new")).metadata.fit_check.measures, expected)
    logged_check = market.read_log(run_directory).manifest.details["fit"]
    assert_frame_equal(market.FitCheck.from_dict(logged_check).measures, expected)


@pytest.mark.parametrize("directory", ["run", "history", "study", "abtest"])
@pytest.mark.slow
def test_saved_result_has_a_report(cli, directory):
    assert cli("report", directory).code == 0
