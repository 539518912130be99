import re
import subprocess
import sys
from html import unescape
from pathlib import Path

import polars as pl
import pytest

import market
from market import charts
from market.reporting.charts.diagnostics import plot_off_policy_estimates
from tests.market.reporting.support import FailingInSmallCatalog
from tests.support import SMALL_FLAGS, load_small_scenario

pytestmark = pytest.mark.slow

INJECTION = "</script><img src=x onerror=document.title='ran'>\"'&"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    scenario = load_small_scenario(
        "umeda2009-4", name=INJECTION, consumers__segments={INJECTION: {"share": 0.5}}
    )
    strategies = {"=" + INJECTION: "random", "switch": "popular+user-cf@3"}
    directory = tmp_path_factory.mktemp("study")
    return market.compare(scenario, strategies, vary={"site.slate": [2, 4]}, seeds=2, out=directory)


@pytest.fixture
def render_page(run_browser):
    """Return a function that gives a page's DOM after a browser has run it, without scripts."""

    def render_page(path):
        page = run_browser(path, "--dump-dom")
        page = re.sub(r"<script>.*?</script>", "", page, flags=re.DOTALL)
        assert page.count("<svg") == page.count('id="chart') > 0
        assert "Chart failed" not in page
        return page

    return render_page


def test_study_page_renders_every_chart_and_escapes_names(study, render_page):
    page = render_page(study.folder / "report.html")
    assert "<img" not in re.sub(r'="[^"]*"', "", page)
    assert unescape(re.search("<title>(.*)</title>", page)[1]) == f"A study of {INJECTION}"
    for title in "by step", "by segment", "by site.slate", "per item", "long tail", "mark switches":
        assert re.search(f"<text[^>]*>[^<]*{title}", page)
    assert unescape(page).index(study.verdict.splitlines()[0]) < unescape(page).index("<table")
    assert "\"'=</script>" in (study.folder / "summary.csv").read_text()


def test_run_page_charts_a_custom_metric(cli, render_page):
    market.run(load_small_scenario(), "item-cf+user-cf@3", out="a")
    Path("mine.py").write_text(
        "import market, polars as pl\ndef fives(log):\n"
        "    return market.by_step(log, log.purchases, (pl.col('rating') == 5).mean())"
    )
    assert cli("report", "a", "--metric", "mine.py:fives").code == 0
    assert "Fives by step" in render_page(Path("a/report.html"))


@pytest.mark.parametrize(
    ("format", "start"), [("png", b"\x89PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")]
)
def test_charts_save_as_images(study, tmp_path, format, start):
    charts.curves(study).save(tmp_path / f"chart.{format}")
    assert (tmp_path / f"chart.{format}").read_bytes().startswith(start)


def test_saved_study_reopens_and_accepts_new_metrics(study):
    saved = market.read_study(study.folder)
    assert saved.summary.equals(study.summary)
    assert charts.curves(study.folder, "ndcg").to_dict()["title"]["text"] == "NDCG by step"


def test_chart_of_items_names_its_market(study):
    assert "only with site.slate=2" in charts.ratings_per_item(study).title.subtitle


def test_cold_start_chart_defaults_to_a_custom_objective():
    def fives(log):
        return market.by_step(log, log.purchases, (pl.col("rating") == 5).mean())

    study = market.compare(load_small_scenario(), ["random"], objective=fives, seeds=1, jobs=1)
    assert charts.cold_start(study).to_dict() == charts.cold_start(study, fives).to_dict()


@pytest.mark.parametrize("plot", [charts.curves, charts.differences, charts.sweep])
def test_chart_rejects_an_unknown_segment(study, plot):
    with pytest.raises(market.InputError, match="unknown segment 'newcomers'"):
        plot(study, segment="newcomers")


@pytest.mark.parametrize("plot", [charts.sweep, charts.abtest])
def test_chart_rejects_an_unknown_statistic(study, plot):
    with pytest.raises(market.InputError, match=r"of must be .*median"):
        plot(study, of="median")


def test_run_without_visits_has_a_report(cli):
    cli("run", "yamashita2009", "--set", "consumers.joins=50", "--set", "steps=3", "--out", "r")
    assert cli("report", "r").code == 0


@pytest.mark.parametrize(
    ("strategies", "item_counts"),
    [
        ([FailingInSmallCatalog], [20]),
        ([FailingInSmallCatalog], [20, 30]),
        ({"a": FailingInSmallCatalog, "b": FailingInSmallCatalog}, [20, 40]),
    ],
)
def test_study_whose_first_market_has_only_failed_strategies_has_a_report(
    tmp_path, strategies, item_counts
):
    scenario = load_small_scenario("storefront")  # its no-slate reference succeeds
    vary = {"items.count": item_counts}
    market.compare(scenario, strategies, vary=vary, seeds=2, jobs=1, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "failed in every run" in page
    assert "too few items" in page


def test_revenue_section_agrees_with_summary_and_verdict(tmp_path):
    scenario = load_small_scenario("storefront", consumers__count=300)
    vary = {"site.slate": [2, 6]}
    study = market.compare(scenario, ["random", "popular"], vary=vary, seeds=3, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert page.count('<p class="headline">With site.slate=') == 2

    revenue_section = page.partition("What the slate earns")[2].partition("</table>")[0]
    gains = study.summary.filter(metric="revenue", segment="all").drop_nulls("over_none")
    totals = gains.select("over_none", "over_none_low", "over_none_high") * scenario.steps
    assert [str(market.Estimate(*total)) in revenue_section for total in totals.rows()] == [
        True
    ] * 4
    half_widths = re.findall(r"± ([\d,]+)\) \w+ than no slate", study.verdict)
    expected = [pytest.approx(high - mean, rel=0.05) for mean, _, high in totals.rows()]
    assert [float(half_width.replace(",", "")) in expected for half_width in half_widths] == [
        True,
        True,
    ]


def test_run_page_states_its_unit_and_period(tmp_path):
    log = market.run(load_small_scenario("storefront"))
    page = market.report(log, tmp_path / "run.html").read_text()
    assert re.search(r"averages [\d.,]+ per step\.", page)
    assert "Totals over steps 1 to 6. " in page


def test_ab_test_page_explains_only_the_sizes_that_it_has(tmp_path):
    market.abtest(load_small_scenario(), "random", "random", seeds=2, jobs=1, out=tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "smallest effect</th>" in page
    assert "consumers needed" not in page


def test_history_charts_use_dates(render_page, tmp_path):
    days = [f"2024-03-{day:02}" for day in range(1, 29)]
    orders = pl.DataFrame({"customer": range(28), "product": ["a", "b"] * 14, "date": days})
    page = render_page(market.report(market.import_history(orders), tmp_path / "history.html"))
    assert re.search(r"<text[^>]*>\d+ Mar 2024<", page) and ">step</text>" not in page


def test_ab_test_charts_have_consistent_colors():
    designs = ["interleaved", "shared"]
    test = market.abtest(
        load_small_scenario(), "random", "oracle", designs=designs, splits=[0.5], seeds=2
    )
    layers = (charts.abtest(test, of).to_dict()["layer"][0] for of in ("estimate", "power"))
    scales = (layer["encoding"]["color"]["scale"] for layer in layers)
    estimate, power = (dict(zip(scale["domain"], scale["range"], strict=True)) for scale in scales)
    assert estimate["shared history"] == power["shared history"]
    assert estimate["true effect"] not in power.values()


def test_off_policy_chart_names_targets_by_their_labels():
    scenario = load_small_scenario("storefront")
    study = market.ope(scenario, "random", {"ideal": "oracle"}, "random", seeds=1, jobs=1)
    assert plot_off_policy_estimates(study).to_dict()["facet"]["sort"] == ["ideal", "random"]


def test_control_characters_in_labels_are_escaped_in_images_and_csv(cli):
    segments = {"a\vb\x1b[31m": {"share": 0.5}}
    scenario = load_small_scenario(steps=2, consumers__segments=segments)
    market.compare(scenario, {"c\x1b": "random", "d": "oracle"}, seeds=2, out="s", report=False)
    market.report("s", images="svg")
    images = "".join(path.read_text() for path in Path("s/charts").glob("*.svg"))
    csv = cli("metrics", "s", "--format", "csv").out
    for text in images, csv, Path("s/summary.csv").read_text():
        assert r"a\x0bb\x1b[31m" in text
        assert r"c\x1b" in text
        assert not {"\v", "\x1b"} & set(text)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_study_under_an_address_space_limit_has_a_verdict_and_a_report(tmp_path):
    command = [sys.executable, "-m", "market", "compare", "yamashita2009", "random", "oracle"]
    command += [*SMALL_FLAGS, "--seeds", "3", "--jobs", "1", "--out", str(tmp_path)]
    process = subprocess.run(
        ["sh", "-c", 'ulimit -v 6000000 && exec "$@"', "sh", *command],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "oracle is best" in process.stdout
    assert "oracle is best" in (tmp_path / "report.html").read_text()
