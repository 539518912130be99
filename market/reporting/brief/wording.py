"""Non-technical names for strategies, metrics and scenario keys, and amounts of money."""

import re
from collections import Counter

from market.experiments.comparison.design import Condition
from market.fitting.uncertain_keys import UNCERTAIN_KEYS
from market.formatting import escape_control_characters, format_list, format_number
from strategies._utils.errors import InputError, truncate_repr
from strategies.spec import Schedule

# Text from the data is truncated, and lists are cut short, so that the brief fits on one page.
MAX_NAME_LENGTH = 40
MAX_LISTED_NAMES = 3

STRATEGY_NAMES = {
    "none": "No recommendations",
    "random": "Random products",
    "popular": "Best sellers",
    "buy-again": "Buy it again",
    "item-cf": "Goes with past purchases",
    "user-cf": "Similar customers bought",
    "similar": "Often bought together",
    "blend": "Similar customers and products",
    "markov": "Often bought next",
    "content": "Resembles past purchases",
    "mf": "Learned tastes",
    "ease": "Learned product links",
    "rules": "Business rules",
    "diverse": "More varied selection",
    "fair": "Fair to all sellers",
    "thompson": "Learns from clicks",
    "linucb": "Learns from each customer's clicks",
    "oracle": "Theoretical best",
}
METRIC_NAMES = {
    "margin": "gross margin",
    "units": "units sold",
    "credited_revenue": "revenue from recommended products",
    "caused_revenue": "revenue that recommendations cause",
    "ctr": "the click rate",
    "conversion": "the share of visits with a purchase",
    "precision": "the share of relevant recommendations",
    "utility": "customer satisfaction",
    "utility_per_visit": "customer satisfaction per visit",
    "total_utility": "total customer satisfaction",
    "gini": "the concentration of sales",
}
# By the last part of a key. Each topic rises with the key's value.
ASSUMPTION_TOPICS = {
    "model": "which model of tastes is right",
    "neighbor_weight": "how closely tastes follow products that sell together",
    "selection": "how far a choice shows a liking",
    "margin": "the margin on each sale",
    "price_sensitivity": "how much prices matter",
    "influence": "how strongly recommendations sway customers",
    "attention": "how much the rest of the shop competes for attention",
    "selectivity": "how much it matters that a recommendation suits the customer",
    "position_bias": "how much the first positions dominate",
    "conversion": "how often a click leads to a purchase",
    "conversion_selectivity": "how much interest matters after a click",
    "discovery": "how well unfamiliar products sell compared with reminders",
    "displacement": "how often a recommended purchase replaces another",
    "substitution": "how readily customers switch products",
    "complementarity": "how far products that go together add to a basket",
}
UNKNOWN_TOPIC = "another setting of the simulation"

_JARGON = {
    "slate": "recommendation list",
    "step": "period",
    "seed": "simulation",
    "consumer": "customer",
    "item": "product",
}
_JARGON_PATTERN = re.compile(rf"\b({'|'.join(_JARGON)})(?=s?\b)")
_CURRENCY_SYMBOLS = {"GBP": "£", "EUR": "€", "USD": "$", "JPY": "¥", "INR": "₹"}


def describe_strategies(conditions: list[Condition]) -> dict[str, str]:
    """Return a name for each condition, by label. Those that would share one are numbered."""
    names = {
        condition.strategy: truncate_name(_describe_strategy(condition)) for condition in conditions
    }
    totals = Counter(names.values())
    numbers: Counter[str] = Counter()
    for label, name in names.items():
        numbers[name] += 1
        if totals[name] > 1:
            names[label] = f"{name} {numbers[name]}"
    return names


def describe_metric(metric: str) -> str:
    """Return a noun phrase for a metric."""
    return METRIC_NAMES.get(metric) or truncate_name(_replace_jargon(metric.replace("_", " ")))


def describe_assumption(key: str) -> str:
    """Return a noun phrase for what a key of `[sensitivity]` stands for."""
    table, _, name = key.rpartition(".")
    if table in ("taste", "items", "consumers.choice") and name in ASSUMPTION_TOPICS:
        return ASSUMPTION_TOPICS[name]
    if key in UNCERTAIN_KEYS:
        return _replace_jargon(UNCERTAIN_KEYS[key].meaning)
    return UNKNOWN_TOPIC


def format_names(names: list[str]) -> str:
    """Join `names`, and replace the last ones by their count if there are too many."""
    if len(names) > MAX_LISTED_NAMES:
        omitted = names[MAX_LISTED_NAMES - 1 :]
        names = [*names[: MAX_LISTED_NAMES - 1], f"{len(omitted)} others"]
    return format_list(names)


def truncate_name(text: str) -> str:
    """Return `text` as one printable line of at most `MAX_NAME_LENGTH` characters."""
    line = escape_control_characters(" ".join(text.split()))
    return line if len(line) <= MAX_NAME_LENGTH else f"{line[: MAX_NAME_LENGTH - 1].rstrip()}…"


def get_currency_prefix(currency: str | None) -> str:
    """Return what precedes an amount in `currency`: its symbol, or else its code."""
    if currency is None:
        return ""
    if not (isinstance(currency, str) and re.fullmatch("[A-Za-z]{3}", currency)):
        raise InputError(
            f"currency must be a three-letter code such as GBP, got {truncate_repr(currency)}"
        )
    code = currency.upper()
    return _CURRENCY_SYMBOLS.get(code, f"{code}\N{NO-BREAK SPACE}")


def format_change(value: float, prefix: str = "", suffix: str = "") -> str:
    """Format a signed change to two significant digits, which is all that a simulation supports."""
    magnitude = format_number(abs(value), digits=2)
    sign = "" if magnitude == "0" else "+" if value > 0 else "\N{MINUS SIGN}"
    joiner = "\N{WORD JOINER}" if prefix else ""  # or a browser may break the line after the sign
    return f"{sign}{joiner}{prefix}{magnitude}{suffix}"


def _describe_strategy(condition: Condition) -> str:
    """Return the user's label, or else the names of the spec's strategies without parameters."""
    if condition.strategy != condition.spec:
        return condition.family
    try:
        stages = Schedule.of(condition.spec).stages
    except InputError:  # a study of format 1 or 2 has a label in place of the spec
        return condition.family
    return ", then ".join(STRATEGY_NAMES.get(stage.name, stage.name) for stage in stages)


def _replace_jargon(text: str) -> str:
    return _JARGON_PATTERN.sub(lambda match: _JARGON[match[1]], text)
