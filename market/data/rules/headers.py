"""Rules that map columns by an export's preset, by their headers, or by their positions."""

from market.data.column_mapping import ColumnMapping
from market.data.columns import Column, select_by_header
from market.data.presets import PRESETS
from market.data.roles import (
    ADJUSTMENT_ROLES,
    FALLBACK_ROLES,
    HISTORY_SCHEMA,
    IMPRESSION_SCHEMA,
    ITEM_FILE_SCHEMA,
    NONE,
)

_REVIEW_HEADERS = {"text", "review", "reviewtext", "body"}  # with these, `title` is the review's
_ITEM_ID = r"(?i)^(B0[0-9A-Z]{8}|\d{9}X|97[89]\d{10}|(sku|item|prod(uct)?|art(icle)?)[\W_]?\d.*)$| "
_CONSUMER_ID = r"(?i)@|^(user|cust(omer)?|client|member|u)[\W_]?\d"
_OPTIONAL_FLAGS = "--rating, --time, --quantity, --price, --total and --order"


def map_headers(mapping: ColumnMapping) -> None:
    """Give each role the column whose header has the highest priority, or ask about a tie."""
    schema = mapping.options.schema
    for preset in PRESETS if schema is HISTORY_SCHEMA else ():
        if all(select_by_header(mapping.columns, [pattern]) for pattern in preset.signature):
            mapping.preset_name = preset.name
            mapping.is_net = preset.is_net
            schema = {role: preset.headers.get(role, []) + schema[role] for role in schema}
            break
    disabled = {FALLBACK_ROLES.get(role) for role in mapping.overrides}
    if "total" in mapping.roles:  # a specified total is the amount paid
        disabled |= {"price", *ADJUSTMENT_ROLES}
    if "price" in mapping.overrides:
        disabled.add("total")
    if not {"price", *ADJUSTMENT_ROLES}.isdisjoint(mapping.overrides):
        disabled.add("order_total")
    # A total precedes the price, which may have the same header in a preset.
    for role in sorted(schema, key=lambda role: role != "total"):
        if (
            role in disabled
            or not mapping.is_unassigned(role)
            or (role == "price" and mapping.amount)
        ):
            continue
        available = mapping.unmapped_columns
        if not _REVIEW_HEADERS.isdisjoint(mapping.table.keys):
            available = [column for column in available if column.key != "title"]
        if role == FALLBACK_ROLES["item"] and "title" in mapping.roles:
            available.append(mapping.roles["title"])
        matches = select_by_header(available, schema[role])
        if not matches and role in mapping.options.id_roles:  # its rows are then dropped
            matches = select_by_header(
                [column for column in mapping.columns if column.is_empty], schema[role]
            )
        if not matches:
            continue
        # A table of lines that was joined to its orders repeats headers, and the line's vary most.
        same_header = [column for column in matches if column.header == matches[0].header]
        column = max(reversed(same_header), key=lambda column: column.cells.n_unique())
        mapping.roles[role] = column
        alternatives = [match for match in matches if not match.cells.equals(column.cells)]
        if (
            alternatives
            and role not in FALLBACK_ROLES.values()
            and not (mapping.preset_name and same_header == matches)
        ):
            mapping.add_question(
                f"{' and '.join(map(str, matches))} could each be the {role} column",
                {
                    mapping.format_flag(role, choice): "it is that one"
                    for choice in (column, *alternatives)
                },
            )
    # A low-priority title may be free text, so it is the fallback only if most ids are empty.
    item = mapping.get_inferred_column("item")
    is_sparse = item and 2 * item.cells.count() < len(item.cells)
    if is_sparse and FALLBACK_ROLES["item"] in schema and "title" in mapping.roles:
        mapping.roles.setdefault(FALLBACK_ROLES["item"], mapping.roles["title"])


def map_positions(mapping: ColumnMapping) -> None:
    """Without a header, assume the column order of MovieLens if the values agree with it."""
    available = mapping.unmapped_columns
    schema = mapping.options.schema
    if mapping.has_header or schema is IMPRESSION_SCHEMA or not available:
        return
    if schema is ITEM_FILE_SCHEMA:
        has_category = len(available) + len(mapping.roles) == 3 and not available[-1].is_numeric
        roles = ["item", "title", "category"] if has_category else ["item", "title"]
        mapping.roles.update(zip(filter(mapping.is_unassigned, roles), available, strict=False))
        return
    id_roles = list(filter(mapping.is_unassigned, ("consumer", "item")))
    if mapping.roles:  # the order is nonstandard, so only a single remaining column is certain
        if len(id_roles) == len(available) == 1:
            mapping.roles[id_roles[0]] = available[0]
        return
    ids = available[:2]
    extras = available[2:]
    roles = ["rating" if _has_ratings(column) else "time" for column in extras]
    if len(extras) == 2 and roles[0] == "rating" and extras[1].is_in_range(0, 1e19, step=1):
        roles[1] = "time"
    elif not all(
        _has_ratings(column) or column.has_dates or column.is_in_range(1e7, 1e19)
        for column in extras
    ):
        return
    # A large numeric id resembles a Unix time, unless a later column is the time.
    has_time_as_id = any(
        column.has_dates or (column.has_times and "time" not in roles) for column in ids
    )
    if len(ids) == 2 and len({*roles}) == len(roles) and not has_time_as_id:
        columns = dict(zip(["consumer", "item", *roles], available, strict=True))
        mapping.ignored += extras
        mapping.roles = {role: columns[role] for role in filter(mapping.is_unassigned, columns)}
        _check_id_order(mapping, *ids)


def ask_for_required(mapping: ColumnMapping) -> None:
    """Ask for each required column that has no match."""
    options = mapping.options
    roles = options.id_roles
    optional_roles = []
    if options.schema is IMPRESSION_SCHEMA:
        roles.append("click")
        if not options.randomized:
            optional_roles = list(filter(mapping.is_unassigned, ("position", "propensity")))
    for role in roles + optional_roles:
        if role in mapping.roles:
            continue
        answers = {mapping.format_flag(role): "COL is its header or number"}
        if role in optional_roles:
            answers[f"--{role} {NONE}"] = "there is none"
        elif len(mapping.columns) == 1:
            answers["--separator TEXT"] = "the file has several columns"
        elif role == "consumer" and mapping.has_header:
            answers |= {"--items FILE": "it is an item file", "--no-header": "the header is data"}
        problem = f"found no {role} column" + ("" if mapping.has_header else ", and no header")
        if role == "item" and options.schema is HISTORY_SCHEMA and not mapping.has_known_headers:
            problem += f"; also select any of {_OPTIONAL_FLAGS} that the file has"
        mapping.add_question(problem, answers)


def _has_ratings(column: Column) -> bool:
    """Accept numbers up to 10, except quantities, which are mostly 1, and prices in cents."""
    is_mostly_one = (column.numbers == 1).sum() > max(3, column.numbers.count() / 2)
    if column.is_in_range(1, 10, step=1) and len(column.distinct_numbers) > 1:
        return not is_mostly_one
    has_cents = column.is_in_range(-10, 10, step=0.01) and not column.is_in_range(-10, 10, step=0.5)
    return column.is_in_range(-10, 10) and not has_cents


def _check_id_order(mapping: ColumnMapping, consumer: Column, item: Column) -> None:
    row_count = item.cells.count()
    has_swapped_cardinality = (
        row_count > 4
        and item.cells.n_unique() >= 0.9 * row_count
        and 1 < consumer.cells.n_unique() <= row_count / 2
    )
    match_rate = max(consumer.compute_match_rate(_ITEM_ID), item.compute_match_rate(_CONSUMER_ID))
    if has_swapped_cardinality or match_rate > 0.5:
        swapped = mapping.roles | {"consumer": item, "item": consumer}
        answers = {
            " ".join(mapping.format_flag(role, column) for role, column in roles.items()): meaning
            for roles, meaning in ((swapped, "so"), (mapping.roles, "not"))
        }
        mapping.add_question(f"there is no header, and {consumer} may have the items", answers)
        mapping.roles = swapped
        mapping.overrides |= {role: column.name for role, column in swapped.items()}
