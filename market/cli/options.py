"""The arguments and options that several commands share, and their parsing."""

import os
import re
import shlex
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from strategies._utils.errors import InputError, truncate_repr

_DATA_SUFFIXES = (
    *(".csv", ".tsv", ".dat", ".parquet", ".json", ".jsonl"),
    *(".xls", ".xlsx", ".zip", ".gz"),
)
# In a spec, an equals sign follows a comma or an at sign, which a label cannot contain.
_LABELED_STRATEGY = re.compile(r"\s*(\w[\w .-]*?)\s*=(.*)", re.DOTALL)


def reject_data_file(source: Any) -> Any:
    """Return `source`, or point to `import` if it is a shop's raw file."""
    if Path(source).name in ("run.json", "study.json"):
        raise InputError(f"{source} is a manifest; give its directory, {Path(source).parent}")
    if str(source).lower().endswith(_DATA_SUFFIXES) and os.path.isfile(source):  # noqa: PTH113
        raise InputError(
            f"{source} is a file of data, which has to be imported first: "
            f"recmarket import {shlex.quote(str(source))} --out history\n"
            "To simulate that shop, then run: recmarket fit history --out shop.toml"
        )
    return source


def reject_history(scenario: str) -> str:
    """Return `scenario`, or point to the missing command if it is a raw file or a history."""
    directory = Path(reject_data_file(scenario))
    # Unlike those of Path, these tests never raise, so the command itself reports an unusable path.
    if not os.path.isdir(directory):  # noqa: PTH112
        return scenario
    from market.config.loading import SCENARIOS
    from market.log.reader import read_manifest
    from market.log.schema import MANIFEST_FILE

    has_manifest = os.path.isfile(directory / MANIFEST_FILE)  # noqa: PTH113
    is_log = has_manifest and scenario not in SCENARIOS.list_names()
    if is_log and read_manifest(directory).kind == "import":
        raise InputError(
            f"{scenario} is an imported history, and not a scenario; fit one to it: "
            f"recmarket fit {shlex.quote(scenario)} --out shop.toml"
        )
    return scenario


def parse_seeds(text: str | None) -> Any:
    """Parse the value of `--seeds` into a count, or into the range from A through B."""
    if text is None:
        return None
    try:
        first, *rest = map(int, text.split(":", 1))
    except ValueError:
        raise InputError(
            f"write --seeds as N or FIRST:LAST, such as 10 or 10:19, not {truncate_repr(text)}"
        ) from None
    if not rest:
        return first
    if first > rest[0]:
        raise InputError(f"the first seed must not exceed the last, got {truncate_repr(text)}")
    return range(first, rest[0] + 1)


def make_seeds_option(help: str) -> Any:
    """Return the option `--seeds`, whose value is that of `parse_seeds`."""
    return typer.Option(metavar="N|A:B", help=help, parser=str, callback=parse_seeds)


def make_option(metavar: str, help: str, *flags: str) -> Any:
    """Return an option whose help text states its default, if it needs to."""
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


def make_source_argument(help: str, metavar: str = "DIR") -> Any:
    """Return an argument that names saved results, and not a shop's raw file."""
    return typer.Argument(metavar=metavar, help=help, callback=reject_data_file)


Scenario = Annotated[
    str,
    typer.Argument(
        metavar="SCENARIO",
        help="An installed scenario's name, or a TOML file.",
        callback=reject_history,
    ),
]
LogDirectory = Annotated[Path, make_source_argument("A run's directory.")]
NewLogDirectory = Annotated[
    Path | None, make_option("DIR", "A new or empty directory. By default, one under runs/.")
]
StudyDirectory = Annotated[
    Path | None, make_option("DIR", "The study's directory. By default, one under studies/.")
]
Overrides = Annotated[
    list[str] | None,
    make_option(
        "KEY=VALUE",
        "Change a scenario key (consumers.count=2000) or a parameter (user-cf.neighbors=15).",
        "--set",
    ),
]
Metrics = Annotated[
    list[str] | None, make_option("NAME", "A metric's name, all, or file.py:function.", "--metric")
]
Objective = Annotated[
    str | None, make_option("METRIC", "The metric to judge by. By default, the scenario's.")
]
Window = Annotated[
    str | None, make_option("A:B", "Read only steps A through B. Either may be left out.")
]
Format = Annotated[Literal["table", "csv", "json"], typer.Option("--format")]
Seeds = Annotated[Any, make_seeds_option("Run on seeds 0 to N - 1, or A through B.")]
Sensitivity = Annotated[
    bool, typer.Option(help="Draw the scenario's [sensitivity] keys for each seed.")
]
Jobs = Annotated[int | None, make_option("N", "The number of workers. By default, one per core.")]
Scheduler = Annotated[str | None, make_option("ADDRESS", "Run on a Dask cluster.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Run everything again, and reuse nothing.")]
Resume = Annotated[
    bool, typer.Option("--resume", help="Also reuse finished runs of your own code or plugins.")
]


def parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the values of `--set`."""
    from market.config.overrides import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def parse_strategies(arguments: list[str] | None) -> dict[str | int, str]:
    """Parse each `[LABEL=]STRATEGY` into a spec by its label, or by its index if it has none."""
    arguments = arguments or []
    specs: dict[str | int, str] = {}
    for index, argument in enumerate(arguments):
        match = _LABELED_STRATEGY.fullmatch(argument)
        # A plugin's path may contain an equals sign, as in lr=0.1/model.py:Class.
        if not match or os.path.isfile(argument.partition(".py:")[0] + ".py"):  # noqa: PTH113
            specs[index] = argument
            continue
        label, spec = match.groups()
        if label in specs or label in arguments:
            raise InputError(f"two strategies are called {truncate_repr(label)}; change one label")
        specs[label] = spec
    return specs


def parse_ranges(assignments: list[str]) -> dict[str, tuple[Any, Any]]:
    """Parse each `NAME=LOW:HIGH` of `--param`. `tune_strategy` then validates the bounds."""
    from strategies.spec import parse_value

    ranges = {}
    for assignment in assignments:
        name, _, bounds = (part.strip() for part in assignment.partition("="))
        if not name or bounds.count(":") != 1:
            raise InputError(
                "write a range as NAME=LOW:HIGH, such as neighbors=5:100, "
                f"not {truncate_repr(assignment)}"
            )
        if name in ranges:
            raise InputError(f"{name} has two ranges; give it one --param")
        low, high = map(parse_value, bounds.split(":"))
        ranges[name] = low, high
    return ranges


def parse_sweeps(assignments: list[str] | None) -> dict[str, list[Any]]:
    """Parse each `KEY=V1,V2` of `--vary`. A value in brackets, braces or quotes may hold commas."""
    from market.config.overrides import parse_assignment

    sweeps = {}
    for assignment in assignments or []:
        key, _, values = (part.strip() for part in assignment.partition("="))
        if not key or not values:
            raise InputError(f"write a sweep as KEY=V1,V2, not {truncate_repr(assignment)}")
        if key in sweeps:
            raise InputError(f"{key} is varied twice; list all its values after one --vary")
        if values[0] in "[{\"'":
            _, sweeps[key] = parse_assignment(f"{key}=[{values}]")
        else:
            sweeps[key] = [parse_assignment(f"{key}={value}")[1] for value in values.split(",")]
    return sweeps


def parse_window(text: str | None) -> Any:
    """Parse the value of `--window` into a pair of bounds, which `Window` then validates."""
    from strategies.spec import parse_value

    if text is None:
        return None
    if text.count(":") != 1:
        raise InputError(
            f"write a window as FIRST:LAST, such as 21:100 or 21:, not {truncate_repr(text)}"
        )
    return tuple(parse_value(bound) if bound.strip() else None for bound in text.split(":"))


def choose_log_directory(*words: object) -> Path:
    """Return a directory under runs/ that is named after `words` and does not exist yet."""
    from market.log.files import slugify

    name = slugify(*words)
    paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists())
