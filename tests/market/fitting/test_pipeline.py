"""The arguments, output files and progress reports of `fit`."""

import logging
import re

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import market
from market import progress
from market.fitting import thread_map
from market.fitting.diagnostics import Grade
from tests.market.fitting.histories import (
    MODEL_NAMES,
    diagnose_history,
    generate_one_off_ratings,
    to_export,
)


@pytest.mark.slow
def test_history_without_times_gets_synthetic_steps():
    history = market.import_history(generate_one_off_ratings(n_steps=10).drop("timestamp"))
    check = market.fit_check(market.fit(history))
    assert check.step is None
    assert check.starts is None
    assert diagnose_history(history).findings.step is None
    with pytest.raises(market.InputError, match="needs times"):
        market.fit(history, step="1w")


@pytest.mark.slow
def test_step_argument_sets_step_length():
    history = market.import_history(generate_one_off_ratings(n_steps=56))
    assert market.fit(history, step="1w").consumers.segments["new"].per_step == pytest.approx(70)
    with pytest.raises(market.InputError, match="shorter --step"):
        market.fit(history, step="6mo")


def test_fit_rejects_tiny_history():
    with pytest.raises(market.InputError, match="too little history"):
        market.fit(market.import_history(generate_one_off_ratings().head(5)))


def test_unfitted_scenario_has_no_check():
    assert market.fit_check("yamashita2009") is None


@settings(max_examples=settings().max_examples // 4)
@given(
    st.tuples(*(st.sampled_from(sizes) for sizes in [(2, 9, 500), (2, 30, 500), (1, 3, 400)])),
    st.sampled_from([None, (0, 1), tuple(range(-100, 100))]),
    st.sampled_from(MODEL_NAMES),
    st.integers(0, 1000),
)
def test_fit_of_any_small_history_runs(sizes, scale, model, seed):
    rng = np.random.default_rng(seed)
    n_rows = 25 + seed % 200
    consumers, items, steps = rng.integers(0, sizes, (n_rows, 3)).T
    ratings = rng.choice(scale or (0,), n_rows)
    columns = {"consumer": consumers, "item": items, "step": steps, "rating": ratings}
    rows = to_export(pl.DataFrame(columns))
    if scale:
        history = market.import_history(rows, rating=3, allow_drops="rated twice")
    else:
        history = market.import_history(rows.drop("rating"))
    if len(history.purchases) < 20:
        with pytest.raises(market.InputError, match="too little"):
            market.fit(history)
        return
    purchases = market.run(market.fit(history), values={"taste.model": model, "steps": 5}).purchases
    assert purchases["utility"].is_finite().all()
    assert set(purchases["rating"]) <= set(history.purchases["rating"])
    assert diagnose_history(history).findings.grade is Grade.UNPROVEN


@pytest.mark.parametrize("existing_file", ["new.toml", "new.npz"])
def test_command_does_not_overwrite_files(cli, shop_directory, tmp_path, existing_file):
    (tmp_path / existing_file).write_text("original")
    result = cli("fit", shop_directory / "history", "--out", "new.toml")
    assert result.code == 2
    assert f"{existing_file} already exists" in result.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["original"]


def test_command_prints_check_and_is_deterministic(cli, shop_directory, shop):
    output = cli("fit", shop_directory / "history").out
    assert "Gini of sales" in output
    assert " ".join(market.fit_check(shop).verdict.split()) in " ".join(output.split())
    assert "shop.npz" in output
    assert market.load_scenario("shop.toml").taste.digest == shop.taste.digest


@pytest.mark.slow
def test_fit_logs_progress_after_each_backtest_and_final_fit(shop_directory, caplog, monkeypatch):
    monkeypatch.setattr(progress, "PROGRESS_INTERVAL_SECONDS", 0)
    with caplog.at_level(logging.INFO, "recmarket"):
        market.fit(shop_directory / "history")
    events = re.findall(r"event=fit_(\w+)", caplog.text)
    assert events == ["started", *["progress"] * 4, "finished"]
    counts = re.findall(r"event=fit_progress .* completed=(\d+) total=4", caplog.text)
    assert counts == ["1", "2", "3", "4"]


@pytest.mark.parametrize("n_threads", [1, 4])
@pytest.mark.slow
def test_fit_does_not_depend_on_thread_count(shop_directory, shop, monkeypatch, n_threads):
    monkeypatch.setattr(thread_map, "get_thread_limit", lambda: n_threads)
    assert market.fit(shop_directory / "history").taste.digest == shop.taste.digest
