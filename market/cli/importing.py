"""The command that imports a shop's files."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import market
from market.cli import options
from market.cli.options import make_option
from market.cli.output import print_document

Text = str | None
Texts = list[str] | None


def import_files(
    context: typer.Context,
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="Ratings or order lines, or a directory."),
    ],
    out: options.NewLogDirectory = None,
    items: Annotated[
        list[Path] | None, make_option("FILE", "Items' titles, categories, prices and costs.")
    ] = None,
    segment: Annotated[
        Text, make_option("COL", "Each consumer's segment, such as their country or tier.")
    ] = None,
    consumers: Annotated[
        list[Path] | None, make_option("FILE", "A row for each consumer, to read --segment from.")
    ] = None,
    query: Annotated[
        Text, make_option("SQL", "Import this SELECT, over tables named after the files.")
    ] = None,
    consumer: Annotated[Text, make_option("COL", "Who rated or bought.")] = None,
    item: Annotated[Text, make_option("COL", "What they rated or bought.")] = None,
    rating: Annotated[
        Text, make_option("COL", "The rating. Without one, rows are purchases.")
    ] = None,
    time: Annotated[Text, make_option("COL", "When it happened.")] = None,
    quantity: Annotated[Text, make_option("COL", "Units bought; negative for a return.")] = None,
    price: Annotated[Text, make_option("COL", "The price of one unit.")] = None,
    total: Annotated[Text, make_option("COL", "What was paid for all of a line's units.")] = None,
    order: Annotated[Text, make_option("COL", "The order or invoice.")] = None,
    impressions: Annotated[
        bool, typer.Option("--impressions", help="Each row is an item that the site showed.")
    ] = False,
    randomized: Annotated[
        bool,
        typer.Option("--randomized", help="Each row's item was assigned uniformly at random."),
    ] = False,
    position: Annotated[Text, make_option("COL", "An impression's position on the slate.")] = None,
    click: Annotated[Text, make_option("COL", "Whether it was clicked.")] = None,
    propensity: Annotated[
        Text, make_option("COL", "The probability of that item at that position.")
    ] = None,
    column: Annotated[
        Texts,
        make_option(
            "ROLE=COL", "Another role, such as status, cancelled, discount, title or category."
        ),
    ] = None,
    ignore: Annotated[
        Texts, make_option("COL", "A column to leave unread, and not ask about.")
    ] = None,
    items_column: Annotated[
        Texts,
        make_option(
            "ROLE=COL", "The item file's item, title, category, seller, price, cost or margin."
        ),
    ] = None,
    exclude: Annotated[
        Texts, make_option("CODE,...", "Items to leave out, such as postage.")
    ] = None,
    exclude_consumer: Annotated[Texts, make_option("ID,...", "Consumers to leave out.")] = None,
    keep_status: Annotated[Texts, make_option("STATUS", "Count this status as a sale.")] = None,
    exclude_status: Annotated[
        Texts, make_option("STATUS", "Count this status as cancelled.")
    ] = None,
    zero_is_rating: Annotated[
        bool | None,
        typer.Option("--zero-is-rating/--zero-is-unrated", help="What a rating of 0 means."),
    ] = None,
    allow_drop: Annotated[
        Texts,
        make_option("REASON", "Let most rows be dropped for this reason, such as no-consumer."),
    ] = None,
    step: Annotated[
        Text, make_option("LENGTH", "Such as 12h, 1d, 2w or 1mo. By default, a day or a week.")
    ] = None,
    day_first: Annotated[
        bool | None, typer.Option("--day-first/--month-first", help="How to read 01/02/2024.")
    ] = None,
    time_format: Annotated[
        Text, make_option("FORMAT", "Such as '%d/%m/%Y %H:%M', or a unit such as seconds or days.")
    ] = None,
    timezone: Annotated[
        Text, make_option("ZONE", "The shop's time zone, such as Europe/Paris.")
    ] = None,
    header: Annotated[
        bool | None, typer.Option("--header/--no-header", help="Whether a row names the columns.")
    ] = None,
    sheet: Annotated[Text, make_option("NAME", "Read only this sheet of a workbook.")] = None,
    encoding: Annotated[Text, make_option("NAME", "Such as utf-8 or cp1250.")] = None,
    separator: Annotated[Text, make_option("TEXT", "Such as ';' or tab.")] = None,
    decimal: Annotated[Text, make_option("MARK", "A point or a comma.")] = None,
    name: Annotated[Text, make_option("TEXT", "What reports call this history.")] = None,
) -> None:
    """Turn a shop's ratings, orders or impressions into an event log.

    Columns are found by their usual names. COL is a name, a number from 1, or none.
    """
    from market.data.import_report import AmbiguousInputError
    from market.reporting.import_summary import summarize_import

    out = out or options.choose_log_directory(name or files[0].stem, "history")
    history_options: dict[str, Any] = {
        "rating": rating,
        "quantity": quantity,
        "price": price,
        "total": total,
        "order": order,
        "columns": _parse_roles(column) or None,
        "segment": segment,
        "consumers": consumers,
        "exclude": exclude,
        "exclude_consumers": exclude_consumer,
        "keep_statuses": keep_status,
        "exclude_statuses": exclude_status,
        "zero_is_rating": zero_is_rating,
    }
    impression_options: dict[str, Any] = {
        "position": position,
        "click": click,
        "propensity": propensity,
    }
    for key, value in (history_options if impressions else impression_options).items():
        if value is not None:
            problem = "does not go with" if impressions else "needs"
            raise market.InputError(
                f"the option for {key.replace('_', ' ')} {problem} --impressions"
            )
    specific_options = impression_options if impressions else history_options
    import_log: Any = market.import_impressions if impressions else market.import_history
    try:
        log = import_log(
            files,
            out,
            **{key: value for key, value in specific_options.items() if value is not None},
            query=query,
            randomized=randomized,
            allow_drops=allow_drop or (),
            consumer=consumer,
            item=item,
            time=time,
            ignore=ignore or (),
            items=items,
            items_columns=_parse_roles(items_column),
            step=step,
            day_first=day_first,
            time_format=time_format,
            timezone=timezone,
            header=header,
            sheet=sheet,
            encoding=encoding,
            separator=separator,
            decimal=decimal,
            name=name,
        )
    except AmbiguousInputError as error:
        error.add_note("\nThis command has the first answers, which are guesses; check each:")
        error.add_note(f"{_format_command(context)} {error.flags}")
        raise
    print_document(summarize_import(log))
    print(f"\nThe log is in {out}")


def _format_command(context: typer.Context) -> str:
    """Format the current command line, from the values that were parsed."""
    words = context.command_path.split()
    for parameter in context.command.params:
        value = context.params[parameter.name or ""]
        if isinstance(value, bool):
            words += parameter.opts if value else parameter.secondary_opts
        elif value is not None:
            flag = parameter.opts[:1] if parameter.opts[0].startswith("--") else []
            for element in value if isinstance(value, tuple | list) else [value]:
                words += [*flag, str(element)]
    return shlex.join(words)


def _parse_roles(assignments: list[str] | None) -> dict[str, str]:
    columns = {}
    for assignment in assignments or []:
        role, separator, column = assignment.partition("=")
        if not separator:
            raise market.InputError(f"write {assignment!r} as ROLE=COL, such as title=Name")
        columns[role.strip()] = column
    return columns
