"""The events and verdicts of Yamashita et al. and Umeda et al., which no change may alter."""

import hashlib
import json
from pathlib import Path

import polars as pl
import pytest

import market
from market.config.bundled import chaney2018, fleder2009, umeda2009, yamashita2009

PINS = json.loads(Path(__file__).with_name("pins.json").read_text())
PINNED_COLUMNS = {
    "visits": ["step", "consumer", "buying", "relevant_on_offer", "best_utility"],
    "impressions": ["step", "consumer", "rank", "item", "fallback", "utility", "relevant"],
    "purchases": ["step", "consumer", "item", "rating", "utility", "source"],
}


def hash_events(log):
    """Hash the pinned columns to six decimals, because processors differ in the last digit."""
    text = "".join(
        log.scan(table).select(columns).collect().write_csv(float_precision=6)
        for table, columns in PINNED_COLUMNS.items()
    )
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("scenario", PINS["events"])
@pytest.mark.slow
def test_the_events_are_as_pinned(scenario):
    expected = PINS["events"][scenario]
    actual = {strategy: hash_events(market.run(scenario, strategy)) for strategy in expected}
    assert actual == expected


@pytest.fixture
def reduced_figure_studies(monkeypatch):
    """Shrink or skip the studies that only feed a figure. Those behind a claim are unchanged."""
    compare = market.compare

    def compare_reduced(*arguments, **options):
        if {"consumers.count", "items.count", "taste.preferences"} & {*options.get("vary", ())}:
            options |= {"values": {"steps": 3}, "seeds": 2}
        return compare(*arguments, **options)

    monkeypatch.setattr(market, "compare", compare_reduced)
    monkeypatch.setattr(yamashita2009, "MARKET_SIZES", [30])
    monkeypatch.setattr(yamashita2009, "SWITCH_STEPS", [30])
    monkeypatch.setattr(umeda2009, "ENVIRONMENTS", ["1", "2", "3", "4"])


@pytest.mark.usefixtures("reduced_figure_studies")
@pytest.mark.parametrize(("paper", "seeds"), [("yamashita2009", 5), ("umeda2009", 3)])
@pytest.mark.slow
def test_the_verdicts_are_as_pinned(cli, paper, seeds):
    result = cli("reproduce", paper, "--seeds", seeds, "--out", "r")
    assert result.code == 0, result.err
    summary = pl.read_csv("r/summary.csv")
    claims = summary.unique(["statement", "reading"], maintain_order=True)
    verdicts = {}
    for claim, reading, verdict in claims.select("claim", "reading", "verdict").rows():
        verdicts.setdefault(f"{claim}, {reading}", []).append(verdict)
    assert verdicts == PINS["verdicts"][paper]
    assert all(f"{claim}. " in result.out for claim in summary["claim"])
    report = Path("r/report.html").read_text()
    assert all(statement in report for statement in summary["statement"])


@pytest.fixture
def short_runs(monkeypatch):
    """Shorten every paper's runs, and return the (scenario, strategy) pairs that are compared."""
    compare = market.compare
    conditions = set()

    def compare_short(scenario, strategies, **options):
        if isinstance(scenario, str):
            options["values"] = options.get("values", {}) | {"steps": 50, "items.count": 100}
        study = compare(scenario, strategies, **options)
        name = getattr(scenario, "name", scenario)
        conditions.update((name, strategy) for strategy in study.summary["strategy"])
        return study

    monkeypatch.setattr(market, "compare", compare_short)
    monkeypatch.setattr(yamashita2009, "SWITCH_STEPS", [30])
    monkeypatch.setattr(yamashita2009, "_plot_figures_2_to_5", lambda *_: {})
    monkeypatch.setattr(fleder2009, "STEPS", 10)
    monkeypatch.setattr(chaney2018, "STEPS", 8)
    monkeypatch.setattr(chaney2018, "WARMUP_STEPS", {"repeated": 2, "single": 4})
    monkeypatch.setattr(chaney2018, "READINGS", {"random places": False})
    return conditions


@pytest.mark.parametrize(
    ("paper", "condition_counts"),
    [
        ("yamashita2009", {"Y1": 0, "Y2": 5, "Y3": 4, "Y4": 4, "Y5": 3, "Y6": 5, "Y7": 3, "Y8": 5}),
        ("umeda2009", {"U1": 5, "U2": 5, "U3": 20, "U4": 5, "U5": 5}),
        ("fleder2009", {"F1": 2, "F2": 3, "F3": 2}),
        ("chaney2018", {"C1": 5, "C2": 4, "C3": 4}),
    ],
)
@pytest.mark.slow
def test_single_claim_has_the_same_result_from_fewer_conditions(
    short_runs, tmp_path, paper, condition_counts
):
    options = {"seeds": 1, "resume": True, "out": tmp_path / "paper", "report": False}
    summary = market.reproduce(paper, **options).summary
    assert set(summary["claim"]) == set(condition_counts)
    for claim, expected_count in condition_counts.items():
        short_runs.clear()
        reproduction = market.reproduce(paper, claims=claim, **options)
        assert reproduction.summary.rows() == summary.filter(claim=claim).rows()
        assert (len(short_runs), reproduction.figures) == (expected_count, {})


def test_unknown_claim_lists_the_names_before_any_run(cli):
    result = cli("reproduce", "fleder2009", "--claim", "F1", "--claim", "F9", "--out", "r")
    assert result.code == 2
    assert result.err == "error: fleder2009 has no claim 'F9'; choose from F1, F2, F3\n"
    assert not Path("r").exists()
    assert "needs a PAPER" in cli("reproduce", "--claim", "F1").err


def test_claim_option_reports_only_that_claim(cli):
    result = cli("reproduce", "yamashita2009", "--claim", "Y1", "--out", "r")
    assert result.code == 0, result.err
    assert pl.read_csv("r/summary.csv").select("claim", "verdict").unique().rows() == [
        ("Y1", "holds")
    ]
