"""Write imported rows as an event log."""

from itertools import pairwise

import numpy as np
import polars as pl

from market.data.import_report import ImportReport
from market.data.options import ImportOptions
from market.log.details import LogDetails, MoneyDetails
from market.log.reader import Log
from market.log.schema import (
    ALL_SEGMENTS,
    BY_POSITION,
    PLACEMENTS,
    Manifest,
    fill_purchase_defaults,
)
from market.log.time_steps import assign_steps, choose_impression_step_length
from market.log.writer import FLUSH_ROWS, LogWriter


def write_log(
    rows: pl.DataFrame,
    consumers: pl.DataFrame,
    items: pl.DataFrame,
    name: str,
    options: ImportOptions,
    report: ImportReport,
) -> Log:
    """Write a log of `rows`, whose ids index `consumers` and `items`. Impressions have a `rank`."""
    has_ratings = "rating" in rows
    has_slates = "rank" in rows
    step_length = options.step
    if has_slates and step_length is None and not rows["time"].has_nulls():
        step_length = choose_impression_step_length(rows["time"])
    steps, time_details = assign_steps(rows["time"], step_length)
    rows = rows.with_columns(steps)
    details = LogDetails(
        step=time_details["step"],
        start=time_details["start"],
        end=time_details["end"],
        scale=[rows["rating"].min(), rows["rating"].max()] if has_ratings else None,
        reading=report.parsing,
        dropped=dict(sorted((+report.dropped_rows).items())),
        notes=report.notes,
        randomized=options.randomized,
    )
    if has_slates:
        details["propensity"] = BY_POSITION
    else:
        details["money"] = _summarize_money(rows, items["price"], report)
    manifest = Manifest(
        kind="import",
        name=name,
        steps=steps.top_k(1)[0],
        slate=rows["rank"].top_k(1)[0] if has_slates else 0,
        feedback="ratings" if has_ratings else "purchases",
        objective="ctr" if has_slates else "utility",
        details=details,
    )
    consumers = consumers.with_row_index("consumer").with_columns(
        joined=_find_first_steps(rows, "consumer"),
        segment=pl.col("segment") if "segment" in consumers else pl.lit(ALL_SEGMENTS),
    )
    # Impressions do not show when an item became available.
    items = items.with_columns(launched=0 if has_slates else _find_first_steps(rows, "item"))
    initial_tables = {"consumers": consumers, "items": items.with_row_index("item")}
    # Batches of whole steps bound the number of rows that are sorted and copied at once.
    writer = LogWriter(manifest, options.out)
    batch_by_step = np.bincount(steps.to_numpy()).cumsum() // FLUSH_ROWS
    last_steps = np.flatnonzero(np.diff(batch_by_step, append=-1)).tolist()
    for previous_step, last_step in pairwise([0, *last_steps]):
        batch = rows.filter(pl.col("step").is_between(previous_step + 1, last_step))
        writer.append_step(
            last_step, (initial_tables | _build_tables(batch, items["price"])).items()
        )
        initial_tables = {}
    return writer.flush()


def _build_tables(rows: pl.DataFrame, item_prices: pl.Series) -> dict[str, pl.DataFrame]:
    visits = rows.select("step", "consumer").unique().sort("step", "consumer")
    if "rank" in rows:
        rows = rows.sort("step", "consumer", "rank", "time", "item", "clicked", "propensity")
        impressions = rows.with_columns(page=1, placement=pl.lit(PLACEMENTS[0]))
        return {"visits": visits, "impressions": impressions}
    rows = rows.with_columns(pl.col("^order$").cast(pl.String))
    rows = rows.sort(key for key in ("time", "consumer", "order", "item") if key in rows)
    rows = fill_purchase_defaults(rows.lazy(), item_prices).collect()
    purchases = rows.with_columns(source=pl.lit("organic"))
    return {"visits": visits.with_columns(buying=True), "purchases": purchases}


def _find_first_steps(rows: pl.DataFrame, role: str) -> pl.Series:
    return rows.group_by(role).agg(pl.col("step").min()).sort(role)["step"]


def _summarize_money(
    rows: pl.DataFrame, item_prices: pl.Series, report: ImportReport
) -> MoneyDetails | None:
    """Return the amounts read, dropped and kept, or None if no purchase has a price."""
    if "rating" in rows or item_prices.is_null().all():
        return None
    purchases = rows.select("item", "quantity", pl.col("^price$")).lazy()
    purchases = fill_purchase_defaults(purchases, item_prices)
    revenue = purchases.select((pl.col("price") * pl.col("quantity")).sum()).collect().item()
    dropped_amounts = sorted(report.dropped_amounts.items())
    return MoneyDetails(
        read=round(report.amount_read, 6),
        dropped={
            reason: round(amount, 6) for reason, amount in dropped_amounts if abs(amount) > 1e-6
        },
        revenue=round(revenue, 6),
    )
