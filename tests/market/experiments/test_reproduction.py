from pathlib import Path

import numpy as np
import pytest

import market
from market.experiments.reproduction import read_reproduction

PAPER = """
import market
def reproduce(directory, **options):
    tests = [market.Test(name, market.Estimate(2, 1, 3), above=0) for name in ("gain", "lead")]
    return market.Reproduction("Title", "Note", [market.Claim("C1", "It pays", "base", tests)], {})
"""


@pytest.mark.parametrize(
    ("intervals", "expected"),
    [
        ([(1, 3)], "holds"),
        ([(1, 3), (-1, 1)], "inconclusive"),
        ([(-1, 1), (-3, -1)], "does not hold"),
    ],
)
def test_claim_has_the_verdict_of_its_worst_test(intervals, expected):
    estimates = [market.Estimate(np.mean(bounds), *bounds) for bounds in intervals]
    tests = [market.Test("", estimate, above=0) for estimate in estimates]
    assert market.Claim("", "", "", tests).verdict == expected


def test_saved_reproduction_has_a_report_with_a_row_per_test(install, tmp_path):
    install("a_paper", PAPER, "[recmarket.papers]\na-paper = a_paper:reproduce")
    reproduction = market.reproduce("a-paper", out=tmp_path / "paper", report=False)
    page = market.report(reproduction).read_text()
    assert "Of 1 verdict on the paper&#39;s claims, 1 holds, 0 do not" in page
    assert page.count(">2.000 [1.000, 3.000]</td>") == 2


@pytest.mark.parametrize(("seeds", "expected"), [(2, "inconclusive"), (3, "holds")])
def test_verdict_needs_three_seeds(install, tmp_path, seeds, expected):
    install("a_paper", PAPER, "[recmarket.papers]\na-paper = a_paper:reproduce")
    reproduction = market.reproduce("a-paper", seeds=seeds, out=tmp_path / "paper", report=False)
    for result in reproduction, read_reproduction(reproduction.folder):
        assert result.summary.select("verdict", "mean").row(0) == (expected, 2)


def test_claims_are_selected_from_a_paper_without_that_parameter(install):
    source = PAPER.replace(
        "[market.Claim(", '[market.Claim("C2", "It lasts", "base", tests), market.Claim('
    )
    install("two_claims", source, "[recmarket.papers]\ntwo-claims = two_claims:reproduce")
    assert [claim.name for claim in market.reproduce("two-claims", claims="C1").claims] == ["C1"]
    for claims in "C3", [], 3:
        with pytest.raises(market.InputError, match="choose from C2, C1"):
            market.reproduce("two-claims", claims=claims)


def test_selected_claims_have_their_own_default_directory(cli, install):
    install("a_paper", PAPER, "[recmarket.papers]\na-paper = a_paper:reproduce")
    assert cli("reproduce", "a-paper", "--claim", "C1").code == 0
    assert list(Path().rglob("report.html")) == [Path("studies/papers/a-paper-C1/report.html")]
