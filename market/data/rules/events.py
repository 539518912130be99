"""Rules that find, by their values, the columns that tell what happened in each row, and when."""

import polars as pl

from market.data.column_mapping import ColumnMapping
from market.data.columns import MAX_CATEGORIES, Column, select_by_header
from market.data.import_report import (
    STATUS_CANCELLED,
    STATUS_NOT_PURCHASED,
    STATUS_SALE,
    STATUS_UNKNOWN,
)
from market.data.parsing import (
    DISLIKE_WORDS,
    LIKE_WORDS,
    NEGATIVE_WORDS,
    POSITIVE_WORDS,
    get_distinct_words,
)
from market.data.roles import (
    HISTORY_SCHEMA,
    ID_HEADER,
    IGNORE,
    NONE,
    QUANTITY_HEADER,
    REVERSAL_ROLES,
)
from market.data.statuses import REVERSAL_PATTERN, classify_status, is_non_sale_status

# Patterns for `Column.is_named`.
_TIME_HEADER = r"date|time|timestamp|datetime|ts|dt|dat|at|on|epoch|unix|when"
_UNRELATED_TIME_HEADER = (
    r"birth\w*|born|dob|since|sign ?up|join\w*|regist\w+|releas\w+|publi\w+|launch\w*|expir\w+"
)
_POST_PURCHASE_HEADER = (
    r"ship\w*|deliver\w*|fulfil\w+|dispatch\w*|paid|payments?|approv\w+|complet\w+|closed|due|"
    r"review\w*|updat\w+|modif\w+|export\w*|last|first"
)
_REVERSAL_HEADER = rf"{REVERSAL_PATTERN}|deleted"
_EXACT_REVERSAL_HEADER = (
    rf"^((is|was|has|order|item|line|qty|quantity|units|date) )*({_REVERSAL_HEADER})"
    r"( (at|on|date|time|timestamp|flag|yn|qty|quantity|units|reason|status))*$"
)
_EVENT_TYPE_HEADER = (
    r"(behaviou?r|action|event|interaction|activity)( (type|kind|code))?$|^(type?|kind)$"
)
_NON_QUANTITY_HEADER = (
    rf"{ID_HEADER}|year|quarter|month|week|weekday|day|dow|hour|minute|step|age|"
    r"line|position|rank|page|disc\w*|tax|vat|store|shop|channel|size|region|segment|tier|level"
)

_MIN_ROWS_FOR_REPEAT = 200  # in this many rows, some item almost certainly occurs twice
_MIN_ATTRIBUTE_REPEATS = 20  # in fewer rows, a status can follow the consumer or item by accident
_MAX_STATUSES = 12


def replace_line_id(mapping: ColumnMapping) -> None:
    """Replace an `item...` column that identifies lines, as in many shops, by the products."""
    item = mapping.get_inferred_column("item")
    if not (item and item.key.startswith("item")):
        return
    fallback = mapping.roles.get("item_fallback")
    others = [
        column
        for column in (fallback, *mapping.unmapped_columns)
        if column and column.has_duplicates
    ]
    alternatives = select_by_header(others, HISTORY_SCHEMA["item"])
    if not alternatives or alternatives[0].is_determined_by(item.cells):
        return
    is_title = alternatives[0] is mapping.roles.get("title")
    is_unique = not item.has_duplicates and (item.is_sequential or not is_title)
    if is_unique or (item.has_duplicates and item.is_line_number(mapping.order_keys)):
        mapping.roles["item"] = alternatives[0]
        mapping.ignored.append(item)


def check_ids(mapping: ColumnMapping) -> None:
    """Ask about an id column that has dates or lists, or that may identify lines."""
    for role in ("consumer", "item"):
        if (column := mapping.get_inferred_column(role)) is None:
            continue
        answers = {f"--{role} COL": f"COL is the {role}", mapping.format_flag(role, column): "not"}
        if column.has_dates:
            mapping.add_question(f"{column} has dates", answers)
        elif column.compute_match_rate(r"^\[.*,.*\]$"):
            mapping.add_question(
                f"{column} has lists as text", {"--query SQL": "SQL splits them"} | answers
            )
        elif role == "item" and _is_line_id(mapping, column):
            mapping.add_question(f"{column} is unique in every row, like the id of a line", answers)


def map_reversals(mapping: ColumnMapping) -> None:
    """Map columns such as `cancelled_at` or `is_returned`, whose non-false values reverse sales."""
    for column in mapping.unmapped_columns:
        if column.is_in_range(0, 0):
            continue
        if column.is_named(_EXACT_REVERSAL_HEADER):
            has_quantities = column.is_named(QUANTITY_HEADER) and column.is_numeric
            if has_quantities and mapping.has_net_quantity:
                mapping.ignored.append(column)
                continue
            has_reasons = column.is_named("reason") or any(
                map(is_non_sale_status, column.distinct_values[:MAX_CATEGORIES])
            )
            if column.has_times or has_quantities or has_reasons or column.is_boolean:
                _map_reversal(mapping, column)
                continue
            is_ambiguous = not column.is_numeric
        elif column.is_named(_REVERSAL_HEADER):
            is_ambiguous = column.has_times or column.is_boolean
        else:  # a sparse date column records an event that affected only those rows
            is_ambiguous = (
                2 * column.cells.count() <= len(column.cells)
                and column.has_dates
                and not column.is_named(f"{_UNRELATED_TIME_HEADER}|{_POST_PURCHASE_HEADER}")
            )
        if is_ambiguous and mapping.is_unassigned("cancelled"):
            _ask_for_reversal(mapping, column)


def map_likes(mapping: ColumnMapping) -> None:
    """Map a column of likes and dislikes as the rating, so that they do not count as purchases."""
    if not mapping.is_unassigned("rating"):
        return
    status = mapping.get_inferred_column("status")
    ambiguous_columns = []
    for column in filter(None, [status, *mapping.unmapped_columns]):
        words = get_distinct_words(column.distinct_values.head(MAX_CATEGORIES))
        if words <= LIKE_WORDS | DISLIKE_WORDS and words & DISLIKE_WORDS:
            mapping.roles["rating"] = mapping.roles.pop("status") if column is status else column
            return
        has_both_signs = words & POSITIVE_WORDS and words & NEGATIVE_WORDS
        if has_both_signs and words <= POSITIVE_WORDS | NEGATIVE_WORDS and column is not status:
            ambiguous_columns.append(column)
    for column in [] if mapping.has_order_lines or "status" in mapping.roles else ambiguous_columns:
        mapping.ask_for_role(column, "is boolean", "rating", IGNORE, "status")


def map_statuses(mapping: ColumnMapping) -> None:
    """Map a column of a few status words, such as view and purchase, whatever its header is."""
    if mapping.overrides.get("status") == NONE:
        return
    for column in mapping.unmapped_columns:
        values = column.distinct_values
        if len(values) > MAX_CATEGORIES or not any(map(is_non_sale_status, values)):
            continue
        current_status = mapping.roles.get("status")
        outcomes = list(map(classify_status, values))
        has_sales = STATUS_SALE in outcomes
        event_count = outcomes.count(STATUS_NOT_PURCHASED)
        is_certain = (
            mapping.has_header
            and 2 * outcomes.count(STATUS_UNKNOWN) <= len(outcomes)
            and (has_sales or {*outcomes} == {STATUS_CANCELLED} or event_count > 1)
        )
        if is_certain and event_count == 0 and (current_status or not has_sales):
            _map_reversal(mapping, column)
        elif is_certain and "status" not in mapping.overrides:
            mapping.roles["status"] = column
            if current_status:
                _map_reversal(mapping, current_status)
        elif "rating" not in mapping.roles:
            role = "cancelled" if current_status and event_count == 0 else "status"
            mapping.ask_for_role(column, "may mark which rows are sales", role, IGNORE)


def map_time(mapping: ColumnMapping) -> None:
    """Map the only column of times that can be those of the events."""
    if not mapping.is_unassigned("time"):
        return
    candidates = [
        column
        for column in mapping.unmapped_columns
        if not column.is_named(f"{_UNRELATED_TIME_HEADER}|{ID_HEADER}") and column.has_times
    ]
    if not candidates:
        return
    later_event = f"{_POST_PURCHASE_HEADER}|{_REVERSAL_HEADER}"
    preferred = [column for column in candidates if not column.is_named(later_event)]
    column = (preferred or candidates)[0]
    # A birth date or a release date is constant for its consumer or item.
    is_event_time = column.is_named(_TIME_HEADER) or (
        column.has_dates and not mapping.is_attribute(column)
    )
    if len(preferred) != 1 or not is_event_time or not mapping.has_header:
        answers = {mapping.format_flag("time", other): f"it is {other}" for other in candidates}
        answers = {mapping.format_flag("time", column): "", **answers, "--time none": "none is"}
        mapping.add_question("cannot determine which column has the times of the events", answers)
    mapping.roles["time"] = column


def map_order(mapping: ColumnMapping) -> None:
    """Map a column that groups the lines of one consumer and time, if it tells two orders apart."""
    if not (mapping.is_unassigned("order") and mapping.has_order_lines and mapping.has_header):
        return
    for column in mapping.unmapped_columns:
        visits = mapping.order_keys
        lines = pl.DataFrame({"order": column.cells, "visit": visits}).drop_nulls()
        is_grouping = len(lines) > lines["order"].n_unique() == lines.n_unique()
        if is_grouping and lines.n_unique() > visits.n_unique() and not column.has_dates:
            mapping.roles["order"] = column
            return


def ask_for_status(mapping: ColumnMapping) -> None:
    """Ask about a column of a few repeated values, if its header may mean a status."""
    if "rating" in mapping.roles or "status" in mapping.options.columns:
        return
    for column in mapping.unmapped_columns:
        value_count = len(column.distinct_values)
        is_coded = column.is_named(_EVENT_TYPE_HEADER) and not mapping.has_order_lines
        is_coded |= column.is_named("paid|bought|purchased|completed") and column.is_boolean
        is_coded &= mapping.is_unassigned("status") and 1 < value_count <= MAX_CATEGORIES
        has_english_header = mapping.has_known_headers and column.header.isascii()
        if is_coded and not column.is_determined_by(mapping.get_cells("item")):
            mapping.ask_for_role(column, "may mark which rows are sales", "status", IGNORE)
        elif not has_english_header and _has_few_words(mapping, column):
            # Most rows of a status are sales, and have the same word.
            is_dominated = (2 * column.cells.drop_nulls().unique_counts() > len(column.cells)).any()
            roles = [IGNORE, "status" if value_count > 1 else "cancelled"]
            if is_dominated and value_count > 1:
                roles.reverse()
            mapping.ask_for_role(column, "has a few repeated words, like a status", *roles)


def ask_for_quantity(mapping: ColumnMapping) -> None:
    """Ask about each column of small per-row numbers, which could be quantities or ratings."""
    if not mapping.is_unassigned("quantity") or "rating" in mapping.roles:
        return
    allows_rating = not mapping.has_order_lines and mapping.is_unassigned("rating")
    for column in mapping.unmapped_columns:
        if column.is_named(_NON_QUANTITY_HEADER) or not (column.distinct_numbers > 1).any():
            continue
        is_often_one = 3 * (column.numbers == 1).sum() >= column.numbers.count()
        has_quantities = (column.is_in_range(-1e4, 1e4, step=1) and is_often_one) or (
            column.is_in_range(-1e4, 1e4) and column.is_named(f"{QUANTITY_HEADER}|count")
        )
        has_ratings = allows_rating and column.is_in_range(0, 10, step=0.5)
        if not (has_quantities or has_ratings or column.is_in_range(1, 10, step=1)):
            continue
        is_named = column.is_named(QUANTITY_HEADER) and not column.is_named("photos?|stock")
        is_per_row = not (
            mapping.is_attribute(column) or column.is_determined_by(mapping.order_keys)
        )
        if (is_named or is_per_row) and not column.is_line_number(mapping.order_keys):
            roles = ["quantity", "rating"]
            if has_ratings and not has_quantities:
                roles.reverse()
            # A sorted column is more likely an id.
            roles.insert(0 if column.numbers.is_sorted() and len(column.cells) > 4 else 1, IGNORE)
            mapping.ask_for_role(column, "has small numbers", *roles, "total")


def _has_few_words(mapping: ColumnMapping, column: Column) -> bool:
    """Return whether a column has a few repeated words, which vary for a consumer and an item."""
    has_gaps = column.cells.has_nulls()
    value_count = len(column.distinct_values) + has_gaps
    is_repeated = 1 < value_count <= min(_MAX_STATUSES, len(column.cells) / 2)
    if not is_repeated or column.compute_match_rate(r"\pL") < 1 or column.has_dates:
        return False
    is_constant = column.cells.n_unique() == 1  # its other values follow the sample
    return has_gaps or is_constant or not mapping.is_attribute(column, _MIN_ATTRIBUTE_REPEATS)


def _is_line_id(mapping: ColumnMapping, item: Column) -> bool:
    """Return whether no item recurs, although the other columns suggest that products do."""
    row_count = item.cells.count()
    if item.has_duplicates or row_count < 4:
        return False
    title = mapping.roles.get("title")
    price = mapping.roles.get("price")
    recurring = [
        column
        for column in filter(None, [title, *mapping.unmapped_columns])
        if 1 < column.cells.n_unique() <= 2 * row_count / 3
        and not (column.is_numeric or column.has_dates)
    ]
    has_many_consumers = mapping.get_cells("consumer").n_unique() >= _MIN_ROWS_FOR_REPEAT
    return has_many_consumers or any(
        item.is_sequential or column is title or (price and price.is_determined_by(column.cells))
        for column in recurring
    )


def _map_reversal(mapping: ColumnMapping, column: Column) -> None:
    """Map `column` to an unassigned reversal role, preferring the one that its header suggests."""
    roles = REVERSAL_ROLES[::-1] if column.is_named(r"re(turn|fund)\w*") else REVERSAL_ROLES
    role = next(filter(mapping.is_unassigned, roles), None)
    if role is not None:
        mapping.roles[role] = column
    elif mapping.overrides.keys().isdisjoint(REVERSAL_ROLES):
        _ask_for_reversal(mapping, column)


def _ask_for_reversal(mapping: ColumnMapping, column: Column) -> None:
    mapping.ask_for_role(column, "may mark canceled or returned sales", "cancelled", IGNORE)
