"""An experiment's directory: a JSON definition, the measured values, a summary and the runs."""

import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import attrs
import cattrs
import filelock
import polars as pl
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn

from market.config.loading import SCENARIOS, find_scenario_file
from market.experiments.result import DesignT, ExperimentMetadata, ExperimentResult, RunRecord
from market.log.files import claim_directory, make_write_error, to_csv, write_files_atomically
from market.log.migrations import migrate_fit_check, migrate_scenario_table
from strategies._utils.errors import InputError

FORMAT_VERSION = 3  # which adds a study's `draws`, and each run's `cpu_seconds`
# The name of the definition file tells the kinds of experiment apart.
STUDY_FILE = "study.json"
AB_TEST_FILE = "abtest.json"
OFF_POLICY_FILE = "ope.json"
REPRODUCTION_FILE = "reproduction.json"
TUNING_FILE = "tuning.json"
VALUES_FILE = "values.parquet"
SUMMARY_FILE = "summary.csv"
REPORT_FILE = "report.html"
BRIEF_FILE = "brief.html"
REPORT_SIGNATURE = b"<footer>Made by recmarket."
MAX_DEFINITION_DEPTH = 100  # a report formats the definition's tables recursively

# The key under which a field is saved, where the two differ.
STORED_KEYS = {
    "condition": "cell",
    "conditions": "cells",
    "directory": "folder",
    "is_reference": "reference",
    "metric_info": "facts",
    "requested_metrics": "asked",
    "offline_scores": "offline",
}
_CORRUPTION_ERRORS = (
    ValueError,
    KeyError,
    TypeError,
    AttributeError,
    FileNotFoundError,
    RecursionError,
    cattrs.BaseValidationError,
)


@contextmanager
def lock_directory(
    out: str | Path | None, definition_file: str
) -> Iterator[tuple[Path, TemporaryDirectory[str] | None]]:
    """Claim `out` for one experiment, and lock it against other processes.

    Args:
        out: A new or empty directory, one that holds this kind of experiment, or None for a
            temporary directory.
        definition_file: The file that marks this kind of experiment.

    Yields:
        The absolute path, and the owner of the directory if it is temporary.
    """
    temporary_directory = None if out else TemporaryDirectory(prefix="recmarket-")
    directory = Path(temporary_directory.name if temporary_directory else str(out))
    if not _is_experiment_directory(directory, definition_file):
        claim_directory(directory, definition_file)
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"another command is working in {directory}; wait, or choose another directory"
        ) from None
    except OSError as error:
        raise make_write_error(directory, error) from None
    try:
        yield directory.absolute(), temporary_directory
    finally:
        lock.release()


def save_result(result: ExperimentResult[Any], summary: pl.DataFrame, directory: Path) -> None:
    """Save `result` and its `summary` in `directory`, beside its runs."""
    definition = {
        "name": result.name,
        "seeds": result.seeds,
        "runs": _converter.unstructure(result.runs, list[RunRecord]),
        "details": _converter.unstructure(result.metadata),
        **_converter.unstructure(result.design),
    }
    values = result.values.rename({"condition": STORED_KEYS["condition"]})
    save_files(directory, result.design.definition_file, definition, values, summary)


def load_result(directory: str | Path, design_class: type[DesignT]) -> ExperimentResult[DesignT]:
    """Load what `save_result` saved, in any released format."""
    with open_files(Path(directory), design_class.definition_file) as (definition, values):
        if "fit" in definition["details"]:  # a study of any format may be of an old fitted market
            migrate_fit_check(definition["details"]["fit"])
        result = ExperimentResult(
            name=definition["name"],
            design=_converter.structure(definition, design_class),
            seeds=definition["seeds"],
            runs=_converter.structure(definition["runs"], list[RunRecord]),
            values=values.rename({STORED_KEYS["condition"]: "condition"}),
            metadata=_converter.structure(definition["details"], ExperimentMetadata),
            directory=Path(directory).absolute(),
        )
        if not _is_consistent(result):
            raise make_corruption_error(directory)
        return result


def save_files(
    directory: Path,
    definition_file: str,
    definition: dict[str, Any],
    values: pl.DataFrame,
    summary: pl.DataFrame,
) -> None:
    """Write an experiment's three files. Earlier results stay until all three are written."""
    parquet = io.BytesIO()
    values.write_parquet(parquet)
    header = {"format": FORMAT_VERSION, "checksum": zlib.crc32(parquet.getbuffer())}
    write_files_atomically(
        {
            # The summary is replaced first, because a spreadsheet may have it locked.
            directory / SUMMARY_FILE: to_csv(summary).encode(),
            directory / VALUES_FILE: parquet.getvalue(),
            directory / definition_file: json.dumps(header | definition, indent=1).encode(),
        }
    )


@contextmanager
def open_files(
    directory: Path, definition_file: str
) -> Iterator[tuple[dict[str, Any], pl.DataFrame]]:
    """Yield the definition and the values that `save_files` wrote, migrated to today's format.

    Raises:
        InputError: The files are missing or corrupt, or the enclosed block cannot parse them.
    """
    path = directory / definition_file
    if not path.is_file():
        raise InputError(f"{directory} is not a study's directory: it has no {definition_file}")
    if not path.stat().st_size:
        raise InputError(
            f"the study in {directory} has not finished; repeat its command with --resume"
        )
    try:
        definition = json.loads(path.read_bytes())
        if (version := definition.pop("format")) > FORMAT_VERSION:
            raise InputError(
                f"{directory} was saved by a newer recmarket, in format {version}; "
                "upgrade to open it"
            )
        parquet = (directory / VALUES_FILE).read_bytes()
        is_too_deep = _get_depth(definition) > MAX_DEFINITION_DEPTH
        if is_too_deep or zlib.crc32(parquet) != definition.pop("checksum"):
            raise make_corruption_error(directory)
        values = pl.read_parquet(parquet)
        if version == 1:
            values = _migrate_format_1(definition_file, definition, values)
        yield definition, values
    except InputError:
        raise
    except _CORRUPTION_ERRORS:
        raise make_corruption_error(directory) from None


def make_corruption_error(directory: str | Path) -> InputError:
    return InputError(f"the study in {directory} is damaged; repeat its command with --resume")


def choose_default_directory(scenario: str, suffix: str, definition_file: str) -> Path:
    """Return `studies/STEM` + `suffix`, numbered if another scenario file has its results there."""
    name = (Path(scenario).stem.strip(". ") or "scenario") + suffix
    scenario_file = identify_scenario_file(find_scenario_file(scenario))
    for number in count(1):
        directory = Path("studies", name if number == 1 else f"{name}-{number}")
        try:
            definition = json.loads((directory / definition_file).read_bytes())
            if definition["details"]["scenario_file"] == scenario_file:
                break
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            break  # no finished experiment there names a scenario file
    return directory


def identify_scenario_file(path: Path) -> str:
    """Return an installed scenario's name, or a path that survives moving the whole project."""
    path = path.resolve()
    if path.stem in SCENARIOS.list_names() and path == find_scenario_file(path.stem).resolve():
        return path.stem
    working_directory = Path.cwd().resolve()
    if path.is_relative_to(working_directory):
        path = path.relative_to(working_directory)
    return path.as_posix()


def is_report(path: Path) -> bool:
    """Return whether `path` is a report or a brief, which recmarket may replace or remove."""
    return path.is_file() and REPORT_SIGNATURE in path.read_bytes()


def _get_depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_get_depth, value), default=0) if isinstance(value, list) else 0


def _is_consistent(result: ExperimentResult[Any]) -> bool:
    """Check that each condition has one run on each seed, and that all values are of such runs."""
    expected = product(range(len(result.design.labels)), result.seeds)
    succeeded = {(run.condition, run.seed) for run in result.runs if not run.error}
    return (
        sorted((run.condition, run.seed) for run in result.runs) == sorted(expected)
        and set(result.values.select("condition", "seed").unique().rows()) <= succeeded
    )


def _is_experiment_directory(directory: Path, definition_file: str) -> bool:
    """Check that recmarket wrote the definition file, which is empty until the runs finish."""
    path = directory / definition_file
    if not path.is_file():
        return False
    if content := path.read_bytes():
        return bool(re.match(rb'\{\s*"format": \d+,\s*"checksum"', content))
    has_outputs = (directory / SUMMARY_FILE).exists() or (directory / REPORT_FILE).exists()
    return (directory / "runs").is_dir() or not has_outputs


def _migrate_format_1(
    definition_file: str, definition: dict[str, Any], values: pl.DataFrame
) -> pl.DataFrame:
    """Update `definition` in place, and return the updated `values`."""
    if definition_file == REPRODUCTION_FILE:
        return values
    details = definition["details"]
    migrate_scenario_table(details["scenario"])
    if definition_file == AB_TEST_FILE:
        definition |= {"first_step": 1, "before": 0, "consumers": None, "period": None}
        return values.with_columns(cuped=False)
    definition["window"] = None
    for score in details["offline"]:
        score["reason"] = "run recmarket offline to see why" if score["ndcg"] is None else None
    return values


def _get_field_overrides(cls: type) -> dict[str, Any]:
    names = attrs.fields_dict(cls).keys() & STORED_KEYS.keys()
    return {name: cattrs.override(rename=STORED_KEYS[name]) for name in names}


_converter = cattrs.Converter()
_converter.register_structure_hook_factory(
    attrs.has, lambda cls: make_dict_structure_fn(cls, _converter, **_get_field_overrides(cls))
)
_converter.register_unstructure_hook_factory(
    attrs.has,
    lambda cls: make_dict_unstructure_fn(
        cls,
        _converter,
        _cattrs_omit_if_default=cls is ExperimentMetadata,
        **_get_field_overrides(cls),
    ),
)
