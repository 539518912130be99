"""The example plugin, installed by pip and used as its tutorial says."""

import io
import runpy
import subprocess
import sys

import polars as pl
import pytest

import market
from tests.support import ROOT

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "docs/examples/recmarket-trending"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    target = tmp_path_factory.mktemp("site")
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", target, EXAMPLE],
        check=True,
    )
    return target


def test_plugin_entry_points_work_from_the_command_line(site, cli, monkeypatch):
    monkeypatch.syspath_prepend(site)
    listing = cli("strategies").out
    assert "trending  (recmarket-trending 1.0)\n    What has sold lately" in listing
    assert "half_life=5.0" in listing
    assert "follow the crowd" in cli("scenarios").out
    assert cli("check", "trending,half_life=2", "--examples", 20).code == 0
    assert cli("run", "fads", "--strategy", "trending,half_life=0").code == 2

    assert cli("run", "fads", "--out", "run").code == 0
    text = cli("metrics", "run", "--metric", "top_seller_share", "--format", "csv").out
    last_purchases = market.read_log("run").purchases.filter(step=20)["item"].to_list()
    share = max(map(last_purchases.count, last_purchases)) / len(last_purchases)
    assert pl.read_csv(io.StringIO(text)).filter(step=20)["value"].item() == pytest.approx(share)


def test_plugin_tests_pass(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    test = runpy.run_path(EXAMPLE / "test_trending.py")["test_trending_passes_check"]
    _, checks = test.pytestmark[0].args
    assert len(checks) == 16
    for check in checks:
        test(check)
