"""What the brief says of the data behind a market, and of its backtests."""

from collections.abc import Iterator

from market.experiments.result import ExperimentMetadata
from market.fitting.check import FitCheck
from market.fitting.diagnostics import Grade
from market.formatting import format_count, format_number
from market.log.details import MoneyDetails
from market.reporting.brief.gain import get_history_summary
from market.reporting.document import Section

# The import's drop reasons that lose real sales, unlike those of returns, discounts and copies.
OMITTED_SALES = {
    "no consumer": "orders with no known customer",
    "no item": "lines with no product",
    "no time": "orders with no date",
    "postage or fee": "postage and fees",
    "excluded code": "excluded products",
    "excluded consumer": "excluded customers",
}


def format_source(metadata: ExperimentMetadata) -> str:
    """Say what the market was built from."""
    if metadata.fit is None:
        return "a simulation of an imaginary shop"
    if (history := get_history_summary(metadata)) is None:
        return "a simulation built from real purchases"
    return (
        f"a simulation built from {format_count(history['purchase_count'], 'real purchase')} "
        f"by {format_count(history['consumer_count'], 'customer')}"
    )


def format_fit_warnings(check: FitCheck | None) -> Iterator[str]:
    """Say how far to trust a market that did not pass all of its checks."""
    if check is None or not check.warnings:
        return
    if check.grade == Grade.POOR:
        yield "The simulation matched the real shop poorly, so this is weak evidence."
    elif check.grade == Grade.UNPROVEN:
        yield "There was too little data to check the simulation, so this is weak evidence."
    else:
        yield "The simulation did not pass all of its checks, so take this as a rough guide."


def build_evidence_section(metadata: ExperimentMetadata) -> Section:
    """Say how well the market predicted its history, and what neither of them covers."""
    heading = "How well the simulation was checked"
    check = metadata.fit_check
    if check is None:
        return Section(heading, ["It was not checked against any real shop."])
    sentences = [*_format_backtests(check), _format_response(metadata, check)]
    history = get_history_summary(metadata)
    return Section(heading, [" ".join(sentences), _format_omissions(history and history["money"])])


def _format_backtests(check: FitCheck) -> Iterator[str]:
    results = check.measures["within"].drop_nulls()
    yield (
        "It was rebuilt from part of the purchases and compared with the rest, and came close "
        f"enough on {results.sum()} of {format_count(len(results), 'measure')}."
    )
    levels = check.measures.filter(kind="level")
    if check.step and len(levels):
        row = levels.row(-1, named=True)  # revenue, or else purchases
        if row["real"]:
            error = format_number(row["error"] / row["real"], percent=True)
            yield f"Its sales forecasts were off by {error} on average, which no range includes."
    if check.step and check.forecast["last_year"].has_nulls():
        yield "With under a year of data, it cannot foresee seasons."
    if len(check.prediction):
        degree = "better" if check.prediction["better"][0] else "no better"
        yield f"It predicted new choices {degree} than a guess that ignores personal taste."


def _format_response(metadata: ExperimentMetadata, check: FitCheck) -> str:
    if (metadata.fit or {}).get("lift"):
        return "The strength of recommendations was set to match a past live test."
    if len(check.response):
        return "How customers respond was partly measured, from what they were shown before."
    return "Purchases cannot show how customers respond to recommendations, so that is assumed."


def _format_omissions(money: MoneyDetails | None) -> str:
    if money is None:
        return "The share of revenue that the data left out was not recorded."
    dropped = money["dropped"]
    # Returns can outweigh the sales that one reason dropped.
    amounts = {name: dropped[key] for key, name in OMITTED_SALES.items() if dropped.get(key, 0) > 0}
    if not amounts:
        return "The data left out none of the revenue in the shop's export."
    total = money["revenue"] + sum(amounts.values())
    share = format_number(100 * sum(amounts.values()) / total, digits=2)
    causes = "; ".join(sorted(amounts, key=amounts.__getitem__, reverse=True))
    return f"The data left out {share}% of revenue ({causes}), and no gain is counted on that part."
