"""The rules that complete a `ColumnMapping`, in the order in which they run.

A rule maps a column only if the evidence allows one interpretation. If an unmapped column could
change which rows are sales, their times or their amounts, a rule asks about it. No rule overrides
the user's flags, and every rule applies whether or not a preset matched.
"""

from market.data.column_mapping import ColumnMapping
from market.data.roles import HISTORY_SCHEMA
from market.data.rules import audit, events, headers, money

_COMMON_RULES = (headers.map_headers, headers.map_positions, headers.ask_for_required)
_EVENT_RULES = (
    events.replace_line_id,
    events.check_ids,
    events.map_reversals,
    events.map_likes,
    events.map_statuses,
    events.map_time,
    events.ask_for_status,
    events.ask_for_quantity,
    events.map_order,
)
_MONEY_RULES = (
    money.check_currency,
    money.map_refunds,
    money.map_discount,
    money.map_cost,
    audit.audit_amounts,
)


def apply_rules(mapping: ColumnMapping) -> None:
    """Apply the rules that suit the table's schema and the roles that it turns out to have."""
    is_history = mapping.options.schema is HISTORY_SCHEMA
    for rule in _COMMON_RULES + (_EVENT_RULES if is_history else ()):
        rule(mapping)
    if mapping.options.needs_prices:
        money.ask_for_item_price(mapping)
    if is_history and ("rating" not in mapping.roles or {"quantity", "order"} & {*mapping.roles}):
        money.map_amount(mapping)
        for rule in _MONEY_RULES if mapping.amount else ():
            rule(mapping)
    # This comes last, so that segmenting by a currency or a status hides it from no rule.
    if mapping.options.segment is not None and mapping.options.consumers is None:
        mapping.roles["segment"] = mapping.require_column("segment", str(mapping.options.segment))
