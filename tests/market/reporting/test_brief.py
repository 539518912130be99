import re
import shutil
from html import escape, unescape

import attrs
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import market
from market.experiments.comparison.analysis import StudyAnalysis
from market.experiments.comparison.design import Condition
from market.experiments.comparison.study import get_analysis
from market.fitting.uncertain_keys import UNCERTAIN_KEYS
from market.log.events import apply_labels
from market.measures.registry import BUILTIN_METRICS
from market.reporting.brief import wording
from market.reporting.brief.gain import compute_shop_totals
from market.reporting.brief.page import build_brief
from market.reporting.document import render_text
from strategies.registry import STRATEGIES
from tests.market.reporting.titled_shop import (
    CONSUMER_COUNT,
    CONSUMER_PREFIX,
    MARKUP,
    fit_shop,
    generate_orders,
)
from tests.support import SAVED_DIRECTORY, load_small_scenario

pytestmark = pytest.mark.slow

# The three words, and anything that looks like a key or an assignment.
JARGON_PATTERN = re.compile(r"step|slate|seed|\w_\w|[a-z]\.[a-z]|=", re.IGNORECASE)
INFLUENCE = "consumers.choice.influence"
SEED_COUNT = 9


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    strategies = ["popular", "item-cf,neighbors=20", "none"]
    return market.compare(
        fit_shop(), strategies, seeds=SEED_COUNT, jobs=1, out=directory, report=False
    )


def read_text(path):
    """Return what a reader sees of a page."""
    html = re.sub("<style>.*</style>", "", path.read_text(), flags=re.DOTALL)
    text = unescape(re.sub("<[^>]*>", " ", html)).replace("\N{WORD JOINER}", "")
    return " ".join(text.split())


def write_brief(study, tmp_path, **options):
    return read_text(market.report(study, tmp_path / "brief.html", brief=True, **options))


def replace_revenue(study, gains):
    """Return the study's analysis, with each condition's revenue per step at 1,000 plus `gains`."""
    result = get_analysis(study).result
    table = 1000.0 + np.array([np.broadcast_to(gain, SEED_COUNT) for gain in gains])
    revenue = pl.Series(table[result.values["condition"], result.values["seed"]])
    value = pl.when(metric="revenue").then(revenue).otherwise("value")
    return StudyAnalysis(attrs.evolve(result, values=result.values.with_columns(value=value)), {})


def test_brief_has_every_part_and_no_jargon(study, cli):
    result = cli("report", study.folder, "--brief", "--currency", "gbp")
    assert result.out == f"The brief is {study.folder / 'brief.html'}\n"
    text = read_text(study.folder / "brief.html")
    assert JARGON_PATTERN.findall(text) == []
    assert "Few simulations" not in text
    assert "From 25 March 2024 to 14 April 2024" in text
    for heading in "What could change this", "How well the simulation", "The test to run next":
        assert heading in text


def test_brief_states_range_of_study_summary(study, tmp_path):
    row = study.summary.filter(strategy="item-cf,neighbors=20", metric="revenue", segment="all")
    low, high = (float(f"{3 * row[column].item():.2g}") for column in ("gain_low", "gain_high"))
    text = write_brief(study, tmp_path, currency="CHF")
    bounds = re.search(r"whole shop's revenue by (\S)CHF ([\d,.]+) to (\S)CHF ([\d,.]+)", text)
    signed = "{}{} {}{}".format(*bounds.groups()).replace("\N{MINUS SIGN}", "-").replace(",", "")
    assert list(map(float, signed.split())) == [low, high]


def test_brief_states_share_of_revenue_that_import_dropped(study, tmp_path):
    orders = generate_orders()
    share = orders.filter(pl.col("customer").is_null())["price"].sum() / orders["price"].sum()
    expected = f"left out {100 * share:.2g}% of revenue (orders with no known customer)"
    assert expected in write_brief(study, tmp_path)


@pytest.mark.parametrize(
    ("grade", "expected"),
    [
        ("poor", "poorly"),
        ("unproven", "too little data"),
        ("fair", "rough guide"),
        (None, "rough guide"),
    ],
)
def test_brief_warns_according_to_grade_of_fit(study, grade, expected):
    result = get_analysis(study).result
    check = result.metadata.fit_check
    assert check.verdict.startswith(f"The fit is {check.grade}:")
    fit = result.metadata.fit | {"grade": grade, "warnings": ["a warning"]}
    result = attrs.evolve(result, metadata=attrs.evolve(result.metadata, fit=fit))
    assert expected in build_brief(StudyAnalysis(result, {}), None).warnings[0]


def test_brief_escapes_titles_and_has_no_consumer_id_or_script(study, tmp_path):
    html = market.report(study, tmp_path / "brief.html", brief=True).read_text()
    assert html.count(escape(MARKUP)) == 9
    for text in MARKUP, CONSUMER_PREFIX, "<script":
        assert text not in html


def test_example_is_what_a_real_consumer_bought_and_was_shown(study):
    *_, example, _ = build_brief(get_analysis(study), None).sections
    columns = zip(*example.parts[0].rows, strict=True)
    bought, *slates = ([f"sku{cell.split()[1]}" for cell in column] for column in columns)
    candidates = generate_orders().group_by("customer").agg("sku")
    matches = {customer for customer, items in candidates.rows() if {*bought} <= {*items}}
    for strategy, slate in zip(["item-cf,neighbors=20", "popular"], slates, strict=True):
        log = market.restore_labels(study.log(strategy), fit_shop())
        rows = apply_labels(log, log.impressions.filter(step=1))
        served = rows.group_by("consumer").agg(pl.col("item").head(3)).rows()
        matches &= {consumer for consumer, items in served if items == slate}
    assert matches


NOISE = np.resize([30, -30, 10, -10], SEED_COUNT)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([0, 100, -50], "Choose “Goes with past purchases” over “Best sellers”."),
        ([100, 0, -50], "Stay with “Best sellers”."),
        ([0, NOISE, -500], "no clear winner, so no clear reason to replace “Best sellers”."),
        ([0, 500 + NOISE, 500], "Replace “Best sellers”, though there is no clear winner."),
    ],
)
def test_decision_follows_leaderboard(study, gains, expected):
    [decision] = build_brief(replace_revenue(study, gains), None).headlines
    assert expected in decision


@pytest.mark.parametrize(("slope", "end"), [(1000, "low"), (-1000, "high")])
def test_decision_names_assumption_that_changes_winner(study, slope, end):
    influence = study.assumptions[INFLUENCE].to_numpy()
    gain = slope * (influence - influence.mean()) + 50
    brief = build_brief(replace_revenue(study, [0, gain, -900]), None)
    topic = wording.describe_assumption(INFLUENCE)
    assert "Replace" not in brief.headlines[0]
    assert f"“Best sellers” could be better. It depends on {topic}" in brief.headlines[0]
    assert f"does better toward the {end} end of our range for {topic}" in render_text(brief)
    assert JARGON_PATTERN.findall(render_text(brief)) == []


def test_decision_replaces_baseline_that_loses_under_every_assumption(study):
    influence = study.assumptions[INFLUENCE].to_numpy()
    gain = 1000 * (influence - influence.mean()) + 50
    [decision] = build_brief(replace_revenue(study, [-900, gain, 0]), None).headlines
    assert decision.startswith("Replace “Best sellers”. “Goes with past purchases” leads, but")


def test_brief_names_assumption_that_only_scales_gain(study):
    gain = 1000 * study.assumptions[INFLUENCE].to_numpy()
    text = render_text(build_brief(replace_revenue(study, [0, gain, -50]), None))
    assert (
        f"smaller toward the low end of our range for {wording.describe_assumption(INFLUENCE)}"
        in text
    )


@pytest.mark.parametrize(
    ("gain", "pattern"),
    [(500, r"random half of the customers.* needs about \d+ week"), (0.01, "no live test of 26")],
)
def test_next_test_has_length_or_is_infeasible(study, gain, pattern):
    brief = build_brief(replace_revenue(study, [0, gain, -50]), None)
    assert re.search(pattern, brief.sections[-1].parts[0])


@pytest.mark.parametrize("arrival_share", [1, 1 / 3])
def test_totals_of_sample_are_those_of_whole_shop(arrival_share):
    fitted = fit_shop().fitted
    # The generated shop gains no consumers, so it is given some.
    parameters = attrs.evolve(fitted.parameters, check=dict(fitted.parameters.check))
    parameters.check["history"] = parameters.check["history"] | {"arrival_rate": 30.0}
    shop = fit_shop().replace_fields(taste=attrs.evolve(fitted, loaded_parameters=parameters))

    def compute_mean_total(count, arrival_rate):
        overrides = {"consumers.count": count, "consumers.segments.new.per_step": arrival_rate}
        study = market.compare(shop, "none", values=overrides, seeds=6, jobs=1, sensitivity=False)
        return compute_shop_totals(get_analysis(study), "revenue").mean()

    actual = compute_mean_total(CONSUMER_COUNT // 3, 30 * arrival_share)
    assert actual == pytest.approx(compute_mean_total(CONSUMER_COUNT, 30), rel=0.15)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("yamashita2009", {}, "There are no prices"),
        ("storefront", {"sensitivity": False}, "There are no real dates"),
        ("storefront", {"objective": "ctr"}, "It would change revenue by"),
        ("storefront", {}, "Few simulations were run"),
        ("storefront", {"seeds": 1}, "a single simulation, so it has no range"),
    ],
)
def test_synthetic_brief_has_percentages_and_no_jargon(name, options, expected, tmp_path):
    options = {"seeds": 2, "jobs": 1} | options
    study = market.compare(load_small_scenario(name), ["random", "popular"], **options)
    text = write_brief(study, tmp_path)
    assert expected in text
    assert "not checked against any real shop" in text
    assert re.search(r"would change [a-z ]+ by \S+%", text)
    assert JARGON_PATTERN.findall(text) == []


def test_cart_brief_limits_no_slate_warning_to_compared_pages():
    overrides = {"site.cart.slate": 2, "site.placement": "cart"}
    study = market.compare(fit_shop(), ["random", "similar"], values=overrides, seeds=1, jobs=1)
    [warning] = build_brief(get_analysis(study), None).warnings
    assert "no recommendations on these pages" in warning


@pytest.mark.parametrize(
    ("placement", "page", "has_context"),
    [("product", "product pages", True), ("cart", "the cart", False)],
)
def test_brief_describes_compared_placement(placement, page, has_context):
    overrides = {f"site.{placement}.slate": 2, "site.placement": placement}
    study = market.compare(fit_shop(), ["none", "similar"], values=overrides, seeds=1, jobs=1)
    brief = build_brief(get_analysis(study), None)
    assert page in brief.title
    assert "Other pages keep their own" in brief.remarks[0]
    *_, example, _ = brief.sections
    assert (f"viewing {MARKUP}" in example.heading) == has_context
    [table] = example.parts
    columns = dict(zip(table.header, zip(*table.rows, strict=True), strict=True))
    assert columns["“No recommendations” shows"][0] == "(nothing)"
    assert sum(MARKUP in cell for cell in columns["“Often bought together” shows"]) == 2


def test_brief_needs_only_study_directory(study, tmp_path):
    copy = shutil.copytree(study.folder, tmp_path / "copy")
    assert fit_shop().source is None  # so there is no scenario file to read
    assert write_brief(copy, tmp_path) == write_brief(study, tmp_path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["study", "trials"])
def test_brief_opens_earlier_formats(version, name, tmp_path):
    text = write_brief(SAVED_DIRECTORY / f"format-{version}" / name, tmp_path)
    assert "would change" in text
    assert JARGON_PATTERN.findall(text) == []


@pytest.mark.parametrize(
    ("strategies", "options", "message"),
    [
        (
            ["random", "popular"],
            {"vary": {"site.slate": [1, 2]}},
            "one market, and this study has 2",
        ),
        (["popular"], {}, "needs two strategies .* has one for popular"),
        (["random", "user-cf"], {"values": {"steps": 1}}, "user-cf left 100% of its positions"),
    ],
)
def test_brief_rejects_study_with_no_single_decision(strategies, options, message, tmp_path):
    study = market.compare(load_small_scenario(), strategies, seeds=1, jobs=1, **options)
    with pytest.raises(market.InputError, match=message):
        write_brief(study, tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"brief": True, "currency": "<b>"}, "three-letter code such as GBP, got '<b>'"),
        ({"currency": "GBP"}, "applies only to a brief"),
        ({"brief": True, "images": "png"}, "a brief has no charts"),
    ],
)
def test_report_rejects_bad_brief_options(study, options, message):
    with pytest.raises(market.InputError, match=message):
        market.report(study, **options)


def test_brief_rejects_run(tmp_path):
    with pytest.raises(market.InputError, match="needs a study from compare"):
        write_brief(SAVED_DIRECTORY / "format-2" / "run", tmp_path)


def test_new_study_removes_outdated_brief_but_no_other_file(tmp_path):
    def run_study():
        scenario = load_small_scenario()
        market.compare(scenario, ["random", "popular"], seeds=1, jobs=1, out=tmp_path, report=False)

    run_study()
    path = market.report(tmp_path, brief=True)
    run_study()
    assert not path.exists()
    path.write_text("mine")
    run_study()
    assert path.read_text() == "mine"


def test_names_of_builtins_have_no_jargon():
    conditions = [Condition(name, name) for name in STRATEGIES.load_builtins()]
    names = [
        *wording.describe_strategies(conditions).values(),
        *map(wording.describe_metric, BUILTIN_METRICS),
        *map(wording.describe_assumption, [*UNCERTAIN_KEYS, "site.slate", "mf.model"]),
    ]
    assert [name for name in names if JARGON_PATTERN.search(name)] == []
    assert wording.describe_assumption("mf.model") == wording.UNKNOWN_TOPIC


def test_strategy_names_keep_labels_and_number_variants():
    specs = ["popular", "popular,refresh=7", "random+popular@3", "mine.py:Mine,size=2"]
    conditions = [Condition(spec, spec) for spec in specs]
    conditions.append(Condition("Today", "Today", spec="popular"))
    assert list(wording.describe_strategies(conditions).values()) == [
        *("Best sellers 1", "Best sellers 2", "Random products, then Best sellers"),
        *("Mine", "Today"),
    ]


@given(st.text())
def test_shortened_text_is_one_printable_line(text):
    line = wording.truncate_name(text)
    assert line.isprintable()
    assert len(line) <= wording.MAX_NAME_LENGTH


def test_long_brief_prints_on_one_page(tmp_path, run_browser):
    specs = ["popular", "item-cf", "user-cf", "similar", "random"]
    strategies = {f"{index} {'WIDE NAME ' * 9}": spec for index, spec in enumerate(specs)}
    shop = market.load_scenario(fit_shop(), {"name": "WIDE NAME " * 9})
    study = market.compare(shop, strategies, seeds=2, jobs=1, objective="purchases")
    path = market.report(study, tmp_path / "brief.html", brief=True, currency="CHF")
    html = path.read_text()
    for paper in "A4", "letter":
        path.write_text(html.replace("@page {", f"@page {{ size: {paper};"))
        pdf_path = tmp_path / f"{paper}.pdf"
        run_browser(path, f"--print-to-pdf={pdf_path}")
        assert len(re.findall(rb"/Type /Page\b", pdf_path.read_bytes())) == 1
