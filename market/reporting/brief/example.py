"""The brief's example: one visitor's recommendations, from the logs of a study."""

from itertools import zip_longest

import polars as pl

from market.evaluation.preview import count_purchases, select_typical_consumer
from market.experiments.comparison.design import ComparisonDesign
from market.experiments.result import ExperimentResult
from market.formatting import format_number
from market.log.reader import Log
from market.log.schema import VISIT_KEY
from market.reporting.brief.wording import truncate_name
from market.reporting.document import Section, Table

ITEM_COUNT = 3


def build_example_sections(
    result: ExperimentResult[ComparisonDesign], names: dict[int, str], currency_prefix: str
) -> list[Section]:
    """Tabulate a typical visitor's latest purchases, and the top of each condition's slate.

    Args:
        result: The study.
        names: The name of each condition to show, by index. They must share a successful seed.
        currency_prefix: What precedes a price.

    Returns:
        One section, or none if no visitor was shown a slate.
    """
    failed_seeds = {run.seed for run in result.runs if run.condition in names and run.error}
    seeds = [seed for seed in result.seeds if seed not in failed_seeds]
    logs = {run.condition: log for run, log in result.iter_logs(names, seeds[:1])}
    log, other_log = (logs[condition] for condition in names)
    is_compared = pl.col("placement") == result.metadata.site.placement
    impressions = {index: logs[index].scan("impressions").filter(is_compared) for index in names}
    visits = log.scan("visits").join(other_log.scan("visits"), VISIT_KEY, "semi")
    served = pl.concat(rows.select(VISIT_KEY) for rows in impressions.values())
    # A fitted market starts with real purchases, and any other has to accumulate them first.
    is_fitted = result.metadata.fit is not None
    is_selected = pl.col("step") == (pl.min("step") if is_fitted else pl.max("step"))
    visitors = visits.join(served, VISIT_KEY, "semi").filter(is_selected).sort("consumer").collect()
    if visitors.is_empty():
        return []
    step = visitors["step"][0]
    consumer = select_typical_consumer(log, visitors["consumer"], step)

    purchases = count_purchases(log, consumer, step)
    columns = {"Bought recently": _describe_items(log, purchases["item"], currency_prefix)}
    kind = "real" if is_fitted and len(purchases) else "simulated"
    heading = f"An example, for one {kind} customer"
    context = ""
    for index, name in names.items():
        rows = impressions[index].filter(step=step, consumer=consumer)
        slate = rows.filter(pl.col("page") == pl.min("page")).sort("rank").collect()
        columns[f"{name} shows"] = _describe_items(logs[index], slate["item"], currency_prefix)
        # A visit's first product page precedes any compared slate, so both runs have the same.
        for title in _describe_items(
            logs[index], slate["context"].drop_nulls().head(1), currency_prefix
        ):
            context = f" viewing {title}"
    cells = zip_longest(*(titles or ["(nothing)"] for titles in columns.values()), fillvalue="")
    return [Section(heading + context, [Table(list(columns), list(cells))])]


def _describe_items(log: Log, items: pl.Series, currency_prefix: str) -> list[str]:
    """Return the title and the list price of the first `ITEM_COUNT` of `items`."""
    has_labels = log.items["label"].is_not_null().any()
    names = []
    for row in log.items[items.head(ITEM_COUNT)].iter_rows(named=True):
        if row["label"]:
            name = row.get("title") or f"{row['category'] or 'Product'} {row['label']}"
        else:
            name = "A new product" if has_labels else f"Product {row['item']}"
        name = truncate_name(name)
        if row["price"] is not None:
            name += f" ({currency_prefix}{format_number(row['price'], 2)})"
        names.append(name)
    return names
