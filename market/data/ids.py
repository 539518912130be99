"""Fill, unify, exclude and encode the ids of consumers and items."""

from collections.abc import Sequence
from typing import TypeVar

import polars as pl

from market.data.import_report import ImportReport
from market.data.parsing import get_categories, map_categories
from market.data.roles import FALLBACK_ROLES, NONE
from strategies._utils.errors import InputError, truncate_repr

_ID_ROLES = ("consumer", "item", "order", "line", "parent", *FALLBACK_ROLES.values())
NULL_ID = r"^(NULL|null|None|NaN|nan|#?N/A|n/a|<NA>|\\N|-+|\(not set\)|undefined)$"
_GUEST_ID = r"(?i)^(0|-1|na|n/a|nan|null|none|guest|anonymous|unknown)$"
_ROUNDED_ID = r"^\d[.,]\d{1,5}E\+[1-9]\d$"  # a long number, as a spreadsheet saves it

Text = TypeVar("Text", pl.Series, pl.Expr)


def normalize_ids(ids: Text) -> Text:
    """Return keys by which to compare ids, which are text.

    A trailing `.0` is removed, because an integer column with a missing value is often exported
    as floats. Email addresses are case-insensitive.
    """
    keys = ids.str.normalize("NFC").str.replace(r"^(\d+)[.,]0$", "$1")
    is_email = keys.str.contains(r"^\S+@\S+\.\S+$")
    folded = pl.when(is_email).then(keys.str.to_lowercase()).otherwise(keys)
    return folded if isinstance(ids, pl.Expr) else pl.select(folded).to_series()


def fill_missing_ids(rows: pl.DataFrame) -> pl.DataFrame:
    """Fill a missing id from other rows if possible, and otherwise with its fallback."""
    rows = rows.with_columns(_mask_null_ids(rows[role]) for role in _ID_ROLES if role in rows)
    for role, fallback in FALLBACK_ROLES.items():
        if role in rows and fallback in rows:
            rows = _fill_by_key(rows, role, fallback)
            rows = rows.with_columns(pl.coalesce(role, fallback)).drop(fallback)
    for role in ("consumer", "time"):  # some exports have these only on an order's first line
        if role in rows and "order" in rows:
            rows = _fill_by_key(rows, role, "order")
    return rows


def unify_ids(rows: pl.DataFrame, role: str, report: ImportReport) -> pl.DataFrame:
    """Replace equivalent ids in the column `role`, such as `5` and `5.0`, by the first in order.

    Raises:
        InputError: An id is in a spreadsheet's scientific notation.
    """
    labels = get_categories(rows[role])
    if rounded := labels.filter(labels.str.contains(_ROUNDED_ID)).first():
        raise InputError(
            f"the {role} id {truncate_repr(rounded)} in {report.column_names[role]} was rounded by "
            f"a spreadsheet, so different {role}s may share it; export that column as text"
        )
    ids = pl.DataFrame({"label": labels, "key": normalize_ids(labels)})
    ids = ids.select("label", canonical=pl.first("label").over("key"))
    variants = ids.filter(pl.col("label") != pl.col("canonical"))
    if variants.is_empty():
        return rows
    # Escapes distinguish Unicode forms that look identical.
    variant, canonical = (ascii(label[:60]) for label in variants.row(0))
    report.notes.append(
        f"{role} ids that have two forms, such as {canonical} and {variant}, "
        f"count as one ({len(variants):,} of them)"
    )
    dtype = rows[role].dtype
    unified = map_categories(
        rows[role], lambda text: text.replace(variants["label"], variants["canonical"]).cast(dtype)
    )
    return rows.with_columns(unified)


def exclude_ids(
    rows: pl.DataFrame, role: str, values: Sequence[str], report: ImportReport
) -> pl.DataFrame:
    """Drop the rows whose `role` is in `values`, each an id or else a comma-separated list."""
    if not values:
        return rows
    present = set(normalize_ids(rows[role].unique().cast(pl.String)))
    ids = [
        part.strip()
        for value in values
        for part in ([value] if value in present else value.split(","))
    ]
    keys = normalize_ids(pl.Series(ids)).to_list()
    present.add(NONE)  # a valid value, which requests no exclusions
    if missing := [label for label, key in zip(ids, keys, strict=True) if key not in present]:
        names = ", ".join(map(truncate_repr, missing))
        report.notes.append(f"there is no {role} {names} to exclude")
    is_excluded = map_categories(rows[role], lambda text: normalize_ids(text).is_in(keys))
    reason = "excluded code" if role == "item" else "excluded consumer"
    return report.drop_rows(rows, reason, is_excluded)


def encode_ids(rows: pl.DataFrame, role: str) -> tuple[pl.DataFrame, pl.Series]:
    """Replace the labels in the column `role` by integer ids from 0.

    Returns:
        The rows, and the label of each id. Shorter labels sort first, which orders numbers.
    """
    unsorted = get_categories(rows[role]).to_frame("label")
    labels = unsorted.sort(pl.col("label").str.len_chars(), "label")["label"]
    ids = pl.int_range(len(labels), dtype=pl.Int32, eager=True)
    encoded = map_categories(rows[role], lambda values: values.replace_strict(labels, ids))
    return rows.with_columns(encoded), labels


def count_rows_by_id(rows: pl.DataFrame, role: str) -> pl.Series:
    """Count the rows of each id that `encode_ids` assigned to `role`, in the order of the ids."""
    return rows[role].value_counts().sort(role)["count"]


def warn_of_guest_id(rows: pl.DataFrame, labels: pl.Series, report: ImportReport) -> None:
    """Add a note if the most frequent encoded consumer looks like a placeholder for all guests."""
    row_counts = count_rows_by_id(rows, "consumer").to_numpy()
    label = labels.gather([int(row_counts.argmax())])
    if normalize_ids(label).str.contains(_GUEST_ID)[0] and row_counts.max() > 2 * row_counts.mean():
        report.notes.append(
            f"the most frequent consumer id, {truncate_repr(label[0])}, may be a placeholder for "
            f"anonymous consumers; to exclude it, add --exclude-consumer={label[0]}"
        )


def _mask_null_ids(ids: pl.Series) -> pl.Expr:
    """Replace by null the words that programs write for a missing id."""
    labels = ids.unique().cast(pl.String)
    null_ids = labels.filter(labels.str.contains(NULL_ID)).to_list()
    # R writes `NA`, which is also a valid id among initials, or on one row among other text.
    if count := ids.is_in(["NA"]).sum():
        others = labels.filter(~labels.is_in(["NA", *null_ids]))
        is_outlier = count > 1 or others.str.contains(r"^(0|[1-9]\d*)$").all()
        if is_outlier and not others.str.contains("^[A-Z]{2}$").any():
            null_ids.append("NA")
    return pl.when(~pl.col(ids.name).is_in(null_ids)).then(ids.name)


def _fill_by_key(rows: pl.DataFrame, role: str, key: str) -> pl.DataFrame:
    """Fill each null in `role` if all other rows with the same `key` have one value."""
    if not 0 < rows[role].null_count() < len(rows):
        return rows
    incomplete_keys = rows[key].filter(rows[role].is_null()).unique().to_frame()
    lookup = rows.select(key, role).join(incomplete_keys, key, "semi").drop_nulls().unique()
    lookup = lookup.unique(key, keep="none")
    if lookup.is_empty():
        return rows
    fill_values = rows.select(key).join(lookup, key, "left", maintain_order="left")[role]
    return rows.with_columns(rows[role].fill_null(fill_values))
