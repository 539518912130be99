"""Build the item catalog from the item file and the history, without postage and fees."""

import shlex

import polars as pl

from market.data.ids import count_rows_by_id, normalize_ids
from market.data.import_report import ImportReport
from market.data.loading import load_rows
from market.data.options import ImportOptions
from market.data.parsing import MISSING_VALUE
from market.data.readers import find_sources
from market.data.roles import ITEM_FILE_SCHEMA, NONE
from market.data.rows import get_quantity

ITEM_ATTRIBUTES = {
    "title": pl.String,
    "category": pl.String,
    "seller": pl.String,
    "cost": pl.Float64,
    "margin": pl.Float64,
}

_DELIVERY = r"postage|shipping|delivery|freight|carriage"
# These two patterns match a whole code or title. Only the second can also match a product.
_CHARGE_NAME = (
    r"(\w+ )?postage|shipping|sales tax|"
    rf"(standard|express|free|flat.rate|next.day|domestic|international) ({_DELIVERY})|"
    rf"({_DELIVERY}) ?(and|&) ?(handling|packing|packaging)|"
    rf"({_DELIVERY}|handling|bank|service|payment) (fee|cost|charge)s?"
)
_POSSIBLE_CHARGE_NAME = rf"{_DELIVERY}|discount|coupon|tax|vat|tip|manual|adjustment|(\w+ )?fees?"
_MIN_TYPICAL_SHARE = 0.95  # if this share of codes match a pattern, the others are atypical
_MAX_LISTED_ITEMS = 12


def load_item_files(
    options: ImportOptions, report: ImportReport, *, needs_prices: bool = False
) -> pl.DataFrame | None:
    """Return the attributes in `options.items`, as `aggregate_item_attributes` does, if any."""
    if options.items is None or not (sources := find_sources(options.items)):
        return None
    item_options = ImportOptions(
        schema=ITEM_FILE_SCHEMA,
        columns=options.items_columns,
        encoding=options.encoding,
        decimal=options.decimal,
        needs_prices=needs_prices,
    )
    # The rows of item files are not counted.
    item_report = ImportReport(report.questions, report.previews, notes=report.notes)
    rows = load_rows(sources, item_options, item_report)
    report.parsing["items"] = item_report.parsing["history"]
    if null_count := rows["item"].null_count():
        report.notes.append(f"the item file has no id in {null_count:,} of its rows")
    items = aggregate_item_attributes(rows)
    if not item_report.column_names.get("category", "").endswith(":token_seq'"):
        return items
    # RecBole separates categories by spaces, or by commas if they contain spaces.
    pattern = r"^([^,]+)" if items["category"].str.contains(",").any() else r"^(\S+)"
    return items.with_columns(pl.col("category").str.extract(pattern).str.strip_chars("' "))


def aggregate_item_attributes(rows: pl.DataFrame) -> pl.DataFrame:
    """Return each item's normalized id, and the mode or median of each attribute in `rows`."""
    items = rows.select(pl.col("item").unique().drop_nulls())
    if "total" in rows:
        quantity = get_quantity(rows)
        price = pl.when(quantity != 0).then(pl.col("total") / quantity).round(9)
        rows = rows.with_columns(price=price)
    for role in (*ITEM_ATTRIBUTES, "price"):
        if role not in rows:
            continue
        if rows[role].dtype.is_numeric():
            values = rows.select("item", role).group_by("item").median()
        else:
            counts = rows.lazy().drop_nulls(role).group_by("item", role).len()
            mode = pl.col(role).cast(pl.String).filter(pl.col("len") == pl.max("len")).min()
            values = counts.group_by("item").agg(mode).collect(engine="streaming")
        items = items.join(values, "item", "left")
    return items.with_columns(item=normalize_ids(items["item"].cast(pl.String)))


def build_catalog(
    labels: pl.Series,
    item_file: pl.DataFrame | None,
    history_attributes: list[pl.DataFrame],
    report: ImportReport,
) -> pl.DataFrame:
    """Merge the attributes from the item files and then from the history.

    The first value of an attribute takes precedence. For the price the last one does, so that a
    price that was paid overrides a list price.

    Args:
        labels: The label of each item id.
        item_file: The result of `load_item_files`.
        history_attributes: Results of `aggregate_item_attributes` for the history.
        report: Receives a note if the item files lack some items.

    Returns:
        The label, category, price, seller, margin and title of each item, in the order of `labels`.
    """
    items = pl.DataFrame({"label": labels, "item": normalize_ids(labels)})
    empty = pl.DataFrame(schema={"item": pl.String, "price": pl.Float64, **ITEM_ATTRIBUTES})
    if item_file is not None and (missing_count := len(items.join(item_file, "item", "anti"))):
        report.notes.append(f"the item file lacks {missing_count:,} of the {len(items):,} items")
    frames = [frame for frame in (empty, item_file, *history_attributes) if frame is not None]
    attributes = (
        pl.concat(frames, how="diagonal")
        .group_by("item")
        .agg(pl.col(*ITEM_ATTRIBUTES).drop_nulls().first(), pl.col("price").drop_nulls().last())
    )
    items = items.join(attributes, "item", "left", maintain_order="left")
    category = pl.col("category")
    return items.with_columns(_extract_first_category(category)).select(
        "label",
        category.mode().max().over(category.str.to_lowercase()),  # one spelling of each
        "price",
        "seller",
        margin=pl.coalesce("margin", pl.col("price") - pl.col("cost")),
        title=pl.col("title").str.normalize("NFC"),
    )


def drop_charges(
    rows: pl.DataFrame, items: pl.DataFrame, excluded_ids: list[str], report: ImportReport
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Drop postage and fees. They occur in many orders, so as items they would fill every slate.

    Args:
        rows: The purchases, with encoded item ids.
        items: The catalog.
        excluded_ids: The values of `--exclude`. "none" among them keeps every charge.
        report: Receives the drops, and notes that list the dropped and the suspect codes.

    Returns:
        The remaining purchases and catalog, with the item ids renumbered.
    """
    if any(NONE in value.split(",") for value in excluded_ids):
        return rows, items
    has_atypical_code = _is_atypical_code(items["label"])
    is_possible_charge = _has_name(items, _POSSIBLE_CHARGE_NAME)
    is_charge = _has_name(items, _CHARGE_NAME) | (is_possible_charge & has_atypical_code)
    sales = count_rows_by_id(rows, "item")
    item_sales = items.with_columns(sales=sales)
    frequent_suspects = item_sales.filter(is_possible_charge & ~is_charge & (sales >= sales.mean()))
    if len(frequent_suspects) and not excluded_ids:
        report.add_question(
            f"these item codes may be fees and not products{_format_items(frequent_suspects)}",
            {
                _format_exclude_flag(frequent_suspects): "so",
                f"--exclude {NONE}": "every code is a product",
            },
        )
    suspects = item_sales.filter((is_possible_charge | has_atypical_code) & ~is_charge)
    if len(suspects):
        report.notes.append(
            f"these codes may not be products, but were kept{_format_items(suspects)}\n"
            f"To leave them out, add {_format_exclude_flag(suspects)}"
        )
    charges = item_sales.filter(is_charge)
    if charges.is_empty():
        return rows, items
    report.notes.append(
        f"these codes are postage or fees, and were left out{_format_items(charges)}\n"
        f"To keep them, add --exclude {NONE}"
    )
    if "price" in rows:
        rows = rows.with_columns(total=pl.col("price") * pl.col("quantity"))
    rows = report.drop_rows(rows, "postage or fee", is_charge.gather(rows["item"]))
    new_ids = (~is_charge).cum_sum().cast(pl.Int32) - 1
    rows = rows.drop("total", strict=False).with_columns(item=new_ids.gather(rows["item"]))
    return rows, items.filter(~is_charge)


def _extract_first_category(text: pl.Expr) -> pl.Expr:
    """Extract `Comedy` from `Comedy|Drama`, or from a list such as `["Comedy", "Drama"]`."""
    quoted = text.str.extract_groups(r"""^\[+\s*(?:"([^"]*)"|'([^']*)')""").struct
    first = pl.coalesce(quoted[0], quoted[1], text.str.extract(r"^([^|]*)")).str.strip_chars()
    is_empty_list = first.str.contains(r"^[\[\]]+$|^\(no .* listed\)$")
    is_missing = first.str.contains(MISSING_VALUE) | is_empty_list
    return pl.when(~is_missing).then(first.str.normalize("NFC")).alias("category")


def _has_name(items: pl.DataFrame, pattern: str) -> pl.Series:
    matches = pl.col("label", "title").str.replace_all("_", " ").str.contains(f"(?i)^({pattern})$")
    return items.select(pl.any_horizontal(matches).fill_null(False)).to_series()


def _is_atypical_code(codes: pl.Series) -> pl.Series:
    """Mark codes such as `POST`, if nearly all codes start with a digit or else contain one."""
    for pattern in (r"^\d", r"\d"):
        is_typical = codes.str.contains(pattern)
        if is_typical.sum() >= _MIN_TYPICAL_SHARE * len(codes):
            return ~is_typical
    return pl.repeat(False, len(codes), eager=True)


def _select_best_sellers(items: pl.DataFrame) -> pl.DataFrame:
    return items.sort("sales", "label", descending=[True, False]).head(_MAX_LISTED_ITEMS)


def _format_items(items: pl.DataFrame) -> str:
    lines = [
        f"{label}: {title or 'no title'}, in {sales:,} of the purchases"
        for label, title, sales in _select_best_sellers(items)["label", "title", "sales"].rows()
    ]
    if len(items) > len(lines):
        lines.append(f"and {len(items) - len(lines):,} more")
    return "".join(f"\n  {line}" for line in lines)


def _format_exclude_flag(items: pl.DataFrame) -> str:
    return f"--exclude {shlex.quote(','.join(_select_best_sellers(items)['label']))}"
