"""Print the share of a period's real visits whose slate would hold an out-of-season item.

Each strategy serves every visit of the period from the real purchases before that step, and best
sellers fill its empty positions. The history must come from `recmarket import`, with titles.
The CPU time is the median over the steps.
"""

import argparse
import time
from datetime import datetime

import numpy as np
import polars as pl

import market
from market.model.random_streams import Draws
from market.simulation.fallback import Fallback
from market.simulation.histories import HistoryReplay
from market.simulation.serving import StrategyRunner
from strategies import Schedule

SLATE_SIZE = 10


def print_row(log: market.Log, visits: pl.DataFrame, spec: str, title_pattern: str) -> None:
    is_stale = log.items["title"].str.contains(title_pattern).fill_null(False).to_numpy()
    runner = StrategyRunner(Schedule.of(spec).stages[0], {})
    runner.fallback = Fallback("popular")
    replay = HistoryReplay(log)
    impression_counts = np.zeros(len(is_stale), np.int64)
    has_stale_item = []
    has_hit = []
    seconds = []
    for (step,), rows in visits.group_by("step", maintain_order=True):
        history = replay.advance_to(step)
        consumers = rows["consumer"].cast(pl.Int64).to_numpy(writable=True)
        draws = Draws("replay").of(step)
        start = time.process_time()
        served = runner.serve(history, step, consumers, SLATE_SIZE, impression_counts, draws)
        seconds.append(time.process_time() - start)
        has_stale_item += (is_stale[served.items] & (served.items >= 0)).any(axis=1).tolist()
        baskets = zip(served.items, rows["item"].to_list(), strict=True)
        has_hit += [np.isin(slate, basket).any() for slate, basket in baskets]
    shares = f"{np.mean(has_stale_item):.1%} | {np.mean(has_hit):.1%}"
    print(f"| `{spec}` | {shares} | {1000 * np.median(seconds):.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("history")
    parser.add_argument("start", type=datetime.fromisoformat)
    parser.add_argument("stop", type=datetime.fromisoformat)
    parser.add_argument("specs", nargs="+")
    parser.add_argument("--titles", default="(?i)christmas|xmas", help="a regular expression")
    arguments = parser.parse_args()
    log = market.read_log(arguments.history)
    is_in_period = pl.col("time").is_between(arguments.start, arguments.stop, "left")
    purchases = log.purchases.filter(is_in_period)
    visits = purchases.group_by("step", "consumer", maintain_order=True).agg("item")
    print(f"{len(visits):,} visits\n")
    print("| Strategy | Out of season | Holds a purchase | CPU ms a step |\n|---|---:|---:|---:|")
    for spec in arguments.specs:
        print_row(log, visits, spec, arguments.titles)


if __name__ == "__main__":
    main()
