"""Yamashita et al. (2009): figures 2 to 7, and claims Y1 to Y8.

Run it with `recmarket reproduce yamashita2009`. docs/results/reproduction.md discusses the results.
"""

import shutil
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import market
from market import Claim, Study, Test, charts, estimate

TITLE = "Yamashita et al. (2009): rating and recommendation in a loop"
NOTE = (
    "The paper's conclusions did not survive in our copy, "
    "so every claim but Y1 is inferred from its captions and stray numbers."
)
READINGS = {"20 nearest": "user-cf", "every rater": "user-cf,neighbors=all"}  # user-CF's spec
BASE_SCENARIO = "yamashita2009"
NEWCOMER_SCENARIO = "yamashita2009-newcomers"
NEWCOMER_SEGMENT = "newcomers"
STRATEGIES = ["random", "popular", "user-cf", "item-cf"]
MARKET_SIZES = [100, 500, 1000, 2000]  # counts of consumers or of items
SWITCH_STEPS = [10, 30, 50, 70]
MIN_DIFFERENCE = 0.02
CLAIMS = ("Y1", "Y2", "Y3", "Y4", "Y5", "Y6", "Y7", "Y8")
# The strategies that each claim on figure 2 reads, besides user-CF and item-CF.
BASELINES_BY_CLAIM = {"Y2": ["random", "popular"], "Y3": ["random"], "Y4": ["random"], "Y5": []}


def reproduce(
    output_directory: Path,
    claims: Collection[str] = CLAIMS,
    with_figures: bool = True,
    **study_options: Any,
) -> market.Reproduction:
    """Run the studies that `claims` need. `study_options` go to `market.compare`."""

    def run_study(name: str, scenario: str, strategies: list[str], **options: Any) -> Study:
        # The figures have many runs in common, and studies in one directory reuse each other's.
        directory = output_directory / "studies"
        study = market.compare(scenario, strategies, out=directory, **options, **study_options)
        shutil.copyfile(directory / "summary.csv", output_directory / f"{name}.csv")
        return study

    results = [_make_rating_share_claim(study_options["seeds"])] if "Y1" in claims else []
    figures = {}
    if learning_claims := BASELINES_BY_CLAIM.keys() & claims:
        baselines = [
            name for claim in sorted(learning_claims) for name in BASELINES_BY_CLAIM[claim]
        ]
        strategies = [*dict.fromkeys(baselines), "user-cf", "item-cf", READINGS["every rater"]]
        study = run_study("figure2", BASE_SCENARIO, strategies)
        for reading in READINGS:
            results += _iter_learning_claims(claims, reading, study)
        if with_figures:
            figures = _plot_figures_2_to_5(study, run_study)

    for number, (reading, user_cf) in enumerate(READINGS.items(), start=1):
        strategies = ["item-cf", user_cf, f"item-cf+{user_cf}@{{t}}"]
        if "Y6" in claims:
            vary = {"t": SWITCH_STEPS}
            study = run_study(f"figure6-{number}", BASE_SCENARIO, strategies, vary=vary)
            results.append(_make_switching_claim(reading, study))
            if with_figures:
                figures[f"Figure 6: switching to user-CF ({reading})"] = charts.curves(study)
        if "Y8" in claims:
            study = run_study(f"figure7-{number}", NEWCOMER_SCENARIO, strategies, vary={"t": [10]})
        elif "Y7" in claims:
            study = run_study(f"figure7-{number}", NEWCOMER_SCENARIO, strategies[:2])
        else:
            continue
        results += _iter_newcomer_claims(claims, reading, study)
        if with_figures:
            chart = charts.curves(study, segment=NEWCOMER_SEGMENT)
            figures[f"Figure 7: switching a newcomer ({reading})"] = chart
    results.sort(key=lambda claim: claim.name)
    return market.Reproduction(TITLE, NOTE, results, figures)


def _plot_figures_2_to_5(base_study: Study, run_study: Callable[..., Study]) -> dict[str, Any]:
    """Plot `base_study`, and run and plot the sweeps, which no claim reads."""
    figures = {"Figure 2: utility by step": charts.curves(base_study)}

    def plot_sweep(number: int, scenario: str, segment: str, key: str, values: list[Any]) -> None:
        study = run_study(f"figure{number}-{key}", scenario, STRATEGIES, vary={key: values})
        plot_summary = partial(charts.sweep, study, segment=segment)
        figures[f"Figure {number}: peak value by {key}"] = plot_summary(of="peak")
        figures[f"Figure {number}: rising step by {key}"] = plot_summary(of="rising_step")

    plot_figure_3 = partial(plot_sweep, 3, BASE_SCENARIO, "all")
    plot_figure_3("consumers.count", MARKET_SIZES)
    plot_figure_3("items.count", MARKET_SIZES)
    plot_figure_3("taste.preferences", ["uniform", "normal", "two-peak"])
    figures["Figure 4: ratings per item"] = charts.ratings_per_item(base_study)

    segments = market.load_scenario(NEWCOMER_SCENARIO).consumers.segments
    newcomer_count = segments[NEWCOMER_SEGMENT].count or 0
    plot_figure_5 = partial(plot_sweep, 5, NEWCOMER_SCENARIO, NEWCOMER_SEGMENT)
    plot_figure_5("consumers.count", [size + newcomer_count for size in MARKET_SIZES])
    plot_figure_5("items.count", MARKET_SIZES)
    return figures


def _make_rating_share_claim(seeds: int | list[int]) -> Claim:
    pair_count = 200_000
    ids = np.arange(pair_count)  # consumer i rates item i
    shares_by_seed = []
    for seed in range(seeds) if isinstance(seeds, int) else seeds:
        preferences = market.VectorTaste().draw(pair_count, pair_count, market.Draws(str(seed)))
        ratings = preferences.rating(ids, ids, preferences.utility(ids, ids), np.zeros(pair_count))
        shares_by_seed.append(np.bincount(ratings.astype(int))[1:] / pair_count)
    tests = [
        Test(f"share rated {rating}", estimate(shares), above=0.19, below=0.21)
        for rating, shares in enumerate(np.transpose(shares_by_seed), start=1)
    ]
    return Claim("Y1", "The cuts split uniform pairs into five equal parts", "either", tests)


def _iter_learning_claims(claims: Collection[str], reading: str, study: Study) -> Iterator[Claim]:
    cf_specs = {"user-CF": READINGS[reading], "item-CF": "item-cf"}
    if "Y2" in claims:
        tests = [
            Test(
                f"highest step, {name} less {baseline}",
                estimate(study.by_step(spec).max(axis=1) - study.by_step(baseline).max(axis=1)),
                above=0,
            )
            for name, spec in cf_specs.items()
            for baseline in BASELINES_BY_CLAIM["Y2"]
        ]
        statement = "Both CF strategies reach higher utility than random and popular"
        yield Claim("Y2", statement, reading, tests)

    if "Y3" in claims or "Y4" in claims:
        yield from _iter_curve_claims(reading, study, cf_specs)

    gini = {name: study.per_seed(spec, "gini") for name, spec in cf_specs.items()}
    lower, higher = sorted(gini, key=lambda name: gini[name].mean())
    difference = estimate(gini[higher] - gini[lower])
    tests = [Test(f"last Gini, {higher} less {lower}", difference, above=MIN_DIFFERENCE)]
    yield Claim("Y5", "The two spread ratings over items differently", reading, tests)


def _iter_curve_claims(reading: str, study: Study, cf_specs: dict[str, str]) -> Iterator[Claim]:
    # An interval needs a value for each seed. The paper summarizes the mean curve, so that summary
    # is reported as a remark.
    random_levels = study.by_step("random").mean(axis=1)
    rising_steps = {}
    peaks = {}
    mean_curve_summaries = {}
    for name, spec in cf_specs.items():
        curves = study.by_step(spec)  # shape (n_seeds, n_steps)
        summaries = list(map(market.rise_and_peak, curves, random_levels))
        rising_steps[name], peaks[name] = np.array(summaries).T
        mean_curve_summaries[name] = market.rise_and_peak(curves.mean(axis=0), random_levels.mean())

    difference = estimate(rising_steps["user-CF"] - rising_steps["item-CF"])
    tests = [
        Test("rising step, user-CF less item-CF", difference, above=0),
        Test("rising step of user-CF", estimate(rising_steps["user-CF"]), above=25, below=45),
    ]
    remark = ", ".join(f"{name} {step:.0f}" for name, (step, _) in mean_curve_summaries.items())
    statement = "Item-CF rises first; user-CF climbs around steps 30 to 40"
    yield Claim("Y3", statement, reading, tests, f"mean curves: {remark}")

    difference = estimate(peaks["user-CF"] - peaks["item-CF"])
    tests = [Test("peak value, user-CF less item-CF", difference, above=0)]
    remark = ", ".join(f"{name} {peak:.3f}" for name, (_, peak) in mean_curve_summaries.items())
    yield Claim("Y4", "User-CF peaks higher than item-CF", reading, tests, f"mean curves: {remark}")


def _make_switching_claim(reading: str, study: Study) -> Claim:
    tests = _compare_switch(reading, study, 30)
    remark = ", ".join(
        f"at {step}: {_compare_switch(reading, study, step)[0].estimate}"
        for step in SWITCH_STEPS
        if step != 30
    )
    return Claim("Y6", "Switching at step 30 beats both", reading, tests, f"less user-CF, {remark}")


def _iter_newcomer_claims(claims: Collection[str], reading: str, study: Study) -> Iterator[Claim]:
    get_early_utility = partial(study.per_seed, segment=NEWCOMER_SEGMENT, steps=(1, 30))
    difference = estimate(get_early_utility("item-cf") - get_early_utility(READINGS[reading]))
    tests = [Test("first 30 steps, item-CF less user-CF", difference, above=0)]
    yield Claim("Y7", "A newcomer does better under item-CF at first", reading, tests)

    if "Y8" in claims:
        tests = _compare_switch(reading, study, 10, NEWCOMER_SEGMENT)
        yield Claim("Y8", "Switching the newcomer at step 10 beats both", reading, tests)


def _compare_switch(reading: str, study: Study, step: int, segment: str = "all") -> list[Test]:
    """Test that switching at `step` beats user-CF alone, and then item-CF alone."""
    user_cf = READINGS[reading]
    switched = study.per_seed(f"item-cf+{user_cf}@{step}", segment=segment)
    return [
        Test(
            f"mean utility, switch less {name}",
            estimate(switched - study.per_seed(spec, segment=segment)),
            above=0,
        )
        for name, spec in {"user-CF": user_cf, "item-CF": "item-cf"}.items()
    ]
