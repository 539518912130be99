"""Umeda et al. (2009): four environments and a trend-chasing market, and claims U1 to U5.

Run it with `recmarket reproduce umeda2009`. docs/results/reproduction.md discusses the results.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import permutations, product
from pathlib import Path
from typing import Any

import market
from market import Claim, Study, Test, charts, estimate

TITLE = "Umeda et al. (2009): collaborative filtering by market environment"
NOTE = (
    "Claims are judged on mean precision over all 50 steps, and a difference under 0.02 counts as "
    "none. Of the comparisons that a claim needs, the one least in its favour is shown."
)
READINGS = {"weighted votes": "weighted", "equal votes": "equal"}  # the value of `user-cf.vote`
ENVIRONMENTS = ["1", "2", "3", "4", "trends"]
NEIGHBOR_COUNTS = [5, 15, 25, 35, 45]
REPORTED_STEPS = [10, 25, 50]
MIN_DIFFERENCE = 0.02
ENVIRONMENTS_BY_CLAIM = {
    "U1": ["1"],
    "U2": ["2"],
    "U3": ["1", "2", "3", "4"],
    "U4": ["3"],
    "U5": ["4"],
}
CLAIMS = tuple(ENVIRONMENTS_BY_CLAIM)


def reproduce(
    output_directory: Path,
    claims: Collection[str] = CLAIMS,
    with_figures: bool = True,
    **study_options: Any,
) -> market.Reproduction:
    """Run the studies that `claims` need. `study_options` go to `market.compare`."""
    required_environments = {name for claim in claims for name in ENVIRONMENTS_BY_CLAIM[claim]}
    results: list[Claim] = []
    figures = {}
    for reading, vote in READINGS.items():
        studies = {
            environment: sweep_neighbors(
                environment,
                values={"user-cf.vote": vote},
                out=output_directory / f"{environment}-{vote}",
                **study_options,
            )
            for environment in ENVIRONMENTS
            if with_figures or environment in required_environments
        }
        results += _iter_claims(claims, reading, studies)
        if with_figures:
            for environment, study in studies.items():
                title = "Trend-chasers" if environment == "trends" else f"Environment {environment}"
                figures[f"{title}, {reading}"] = charts.segments(study)
    results.sort(key=lambda claim: (claim.name, claim.statement))
    return market.Reproduction(TITLE, NOTE, results, figures)


def sweep_neighbors(environment: str, **study_options: Any) -> Study:
    """Run user-CF in `environment` with each of `NEIGHBOR_COUNTS`."""
    vary = {"user-cf.neighbors": NEIGHBOR_COUNTS}
    return market.compare(f"umeda2009-{environment}", "user-cf", vary=vary, **study_options)


def get_precision(study: Study, neighbor_count: int, **options: Any) -> Any:
    """Return each seed's precision in a study from `sweep_neighbors`."""
    return study.per_seed(f"user-cf,neighbors={neighbor_count}", **options)


def _iter_claims(
    claims: Collection[str], reading: str, studies: dict[str, Study]
) -> Iterator[Claim]:
    def compare_counts(
        environment: str, pairs: Iterable[tuple[int, ...]], segment: str = "all", **bounds: float
    ) -> Test:
        """Return the weakest test of the difference in precision between two neighbor counts."""
        precision = partial(get_precision, studies[environment], segment=segment)
        return _select_weakest_test(
            Test(f"{a} neighbours less {b}", estimate(precision(a) - precision(b)), **bounds)
            for a, b in pairs
        )

    def format_reported_steps(environment: str, segment: str = "all") -> str:
        precision = partial(get_precision, studies[environment], segment=segment)
        lines = []
        for step in REPORTED_STEPS:
            values = (precision(count, steps=(step, step)) for count in NEIGHBOR_COUNTS)
            means = " ".join(f"{per_seed.mean():.2f}" for per_seed in values)
            lines.append(f"environment {environment}, step {step}, 5 to 45 neighbours: {means}")
        return "\n".join(lines)

    if "U1" in claims:
        test = compare_counts("1", permutations(NEIGHBOR_COUNTS, 2), below=MIN_DIFFERENCE)
        statement = "In environment 1, precision does not depend on the number of neighbours"
        yield Claim("U1", statement, reading, [test], format_reported_steps("1"))

    if "U2" in claims:
        test = compare_counts("2", product([25, 35, 45], [5, 15]), above=MIN_DIFFERENCE)
        statement = "In environment 2, 25, 35 and 45 neighbours are best"
        yield Claim("U2", statement, reading, [test], format_reported_steps("2"))

    if "U3" in claims:
        test = _select_weakest_test(
            Test(
                f"environment {simple} less {multi}, {count} neighbours",
                estimate(
                    get_precision(studies[simple], count) - get_precision(studies[multi], count)
                ),
                above=MIN_DIFFERENCE,
            )
            for simple, multi in [("1", "2"), ("3", "4")]
            for count in NEIGHBOR_COUNTS
        )
        yield Claim("U3", "Multi-cluster precision is below simple-cluster", reading, [test])

    for name, environment, best_count in [("U4", "3", 5), ("U5", "4", 15)]:
        if name not in claims:
            continue
        pairs = [(best_count, count) for count in NEIGHBOR_COUNTS if count != best_count]
        for segment in "frequent", "occasional":
            test = compare_counts(environment, pairs, segment, above=MIN_DIFFERENCE)
            statement = (
                f"In environment {environment}, {best_count} neighbours are best for {segment} "
                "buyers"
            )
            remark = format_reported_steps(environment, segment)
            yield Claim(name, statement, reading, [test], remark)


def _select_weakest_test(tests: Iterable[Test]) -> Test:
    """Select the test with the worst verdict and the least slack, which decides the claim."""

    def get_sort_key(test: Test) -> tuple[int, float]:
        slack = min(test.estimate.mean - test.above, test.below - test.estimate.mean)
        return ["does not hold", "inconclusive", "holds"].index(test.verdict), slack

    return min(tests, key=get_sort_key)
