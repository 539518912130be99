"""A sensitivity analysis of the claims that did not hold, under one other reading at a time.

`python -m scenarios.other_readings` prints the tables in docs/results/reproduction.md.
"""

from typing import Any

import market
from market import estimate
from scenarios.umeda2009 import MIN_DIFFERENCE, NEIGHBOR_COUNTS, get_precision, sweep_neighbors
from scenarios.yamashita2009 import BASE_SCENARIO, NEWCOMER_SCENARIO, NEWCOMER_SEGMENT

SEED_COUNT = 5

# Each reading's overrides of the bundled scenario.
YAMASHITA_READINGS: dict[str, dict[str, Any]] = {
    "as bundled": {},
    "popular by count": {"popular.by": "count"},
    "10 neighbours": {"user-cf.neighbors": 10},
    "50 neighbours": {"user-cf.neighbors": 50},
    "item-CF drops negatives": {"item-cf.negative": False},
    "60 steps": {"steps": 60},
    "200 steps": {"steps": 200},
}
UMEDA_READINGS: dict[str, dict[str, Any]] = {
    "as bundled": {},
    "equal votes": {"user-cf.vote": "equal"},
    "equal votes, 25 steps": {"user-cf.vote": "equal", "steps": 25},
    "Pearson": {"user-cf.similarity": "pearson"},
    "unliked categories have utility 0.05": {"taste.unliked": 0.05},
    "logit choice": {"consumers.choice": {"kind": "logit", "taste": 5, "influence": 0.1}},
    "the slate weighs 200 times more": {"consumers.choice.recommended": 20},
}


def print_yamashita_table() -> None:
    """Print the differences behind claims Y2, Y6 and Y8 under each reading, as Markdown."""
    _print_header(
        "Reading",
        "Y2: item-CF's highest step less popular's",
        "Y6: switch less the better one",
        "Y8: likewise",
    )
    strategies = ["popular", "item-cf", "user-cf", "item-cf+user-cf@30", "item-cf+user-cf@10"]
    for reading, overrides in YAMASHITA_READINGS.items():
        study = market.compare(BASE_SCENARIO, strategies, values=overrides, seeds=SEED_COUNT)
        newcomer_study = market.compare(
            NEWCOMER_SCENARIO, strategies, values=overrides, seeds=SEED_COUNT
        )
        _print_row(
            reading,
            estimate(study.by_step("item-cf").max(axis=1) - study.by_step("popular").max(axis=1)),
            _estimate_switch_gain(study, 30, "all"),
            _estimate_switch_gain(newcomer_study, 10, NEWCOMER_SEGMENT),
        )


def print_umeda_table() -> None:
    """Print the best neighbor counts for claims U4 and U5 under each reading, as Markdown."""
    environments = ["3", "4"]
    columns = [(name, segment) for name in environments for segment in ("frequent", "occasional")]
    _print_header("Reading", *(f"Environment {name}, {segment}" for name, segment in columns))
    for reading, overrides in UMEDA_READINGS.items():
        studies = {
            name: sweep_neighbors(name, values=overrides, seeds=SEED_COUNT) for name in environments
        }
        cells = (_format_best_counts(studies[name], segment) for name, segment in columns)
        _print_row(reading, *cells)


def _estimate_switch_gain(study: market.Study, step: int, segment: str) -> market.Estimate:
    """Estimate the utility of switching at `step`, minus that of the better strategy alone."""
    baselines = [study.per_seed(strategy, segment=segment) for strategy in ("item-cf", "user-cf")]
    best_baseline = max(baselines, key=lambda utility: utility.mean())
    return estimate(study.per_seed(f"item-cf+user-cf@{step}", segment=segment) - best_baseline)


def _format_best_counts(study: market.Study, segment: str) -> str:
    """Format the neighbor counts whose mean precision is within `MIN_DIFFERENCE` of the best."""
    means = {
        count: get_precision(study, count, segment=segment).mean() for count in NEIGHBOR_COUNTS
    }
    threshold = max(means.values()) - MIN_DIFFERENCE
    return ", ".join(str(count) for count, mean in means.items() if mean > threshold)


def _print_header(*names: str) -> None:
    print()
    _print_row(*names)
    _print_row(*["---"] * len(names))


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    print_yamashita_table()
    print_umeda_table()
