"""The repetition of a saved run from its manifest, to check that its events are reproducible."""

import copy
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import polars as pl

from market.config.loading import ScenarioLike
from market.config.overrides import set_dotted_keys
from market.config.schema import Scenario
from market.config.serialization import from_table
from market.log.migrations import get_former_strategy_defaults, list_stored_tables
from market.log.reader import Log, LogLike, list_stored_columns, read_log, scan_stored_table
from market.log.schema import Manifest
from market.simulation.run_config import build_run_config
from market.simulation.simulation import Simulation
from strategies._utils.errors import InputError, prefix_errors
from strategies.spec import Schedule, Stage

BATCH_ROW_COUNT = 2_000_000


@attrs.frozen
class Verification:
    """The result of `verify`. It is truthy if the events are identical.

    Attributes:
        difference: A description of the first row that differs, or None.
        changes: The versions, scenario keys and parameters that differ from the saved run's.
    """

    difference: str | None
    changes: list[str]

    def __bool__(self) -> bool:
        return self.difference is None

    def __str__(self) -> str:
        lines = [self.difference or "The events are identical."]
        if self.changes or self.difference:
            changes = ", ".join(self.changes) or "no version or parameter"
            lines.append(f"Changed since the run: {changes}.")
        return "\n".join(lines)


def verify(
    log: LogLike,
    strategy: Any = None,
    *,
    scenario: ScenarioLike | None = None,
    values: Mapping[str, Any] | None = None,
) -> Verification:
    """Repeat a run, and compare the two logs row by row.

    A manifest never loads code, so any user code that the run used must be passed again.

    Args:
        log: The saved run, or its directory.
        strategy: The run's strategy. The default is the manifest's, which must be registered.
        scenario: The run's scenario. The default is the manifest's.
        values: Overrides by dotted key, such as a user-defined taste, choice or dynamic.

    Raises:
        InputError: If `log` has no simulated step, or the run needs code that was not passed.
    """
    saved_log = read_log(log)
    manifest = saved_log.manifest
    if manifest.kind != "run" or manifest.last_step < 0:
        raise InputError(
            f"the log has no simulated step to repeat: its kind is {manifest.kind!r} and its "
            f"last_step is {manifest.last_step}"
        )
    if "caller_from" in manifest.details and strategy is None:
        raise InputError(
            f"a script answered this run's requests from step {manifest.details['caller_from']}; "
            "run that script again"
        )
    saved_log.verify()
    with prefix_errors("the run's manifest"):
        if scenario is None:
            scenario = _restore_scenario(manifest, values or {})
            values = None
        if strategy is None:
            strategy = _restore_schedules(manifest)
    with tempfile.TemporaryDirectory(prefix="recmarket-") as output_directory:
        seed = manifest.seed or 0
        config = build_run_config(scenario, strategy, values)
        simulation = Simulation(config, seed=seed, out=output_directory)
        new_log = simulation.run(min(saved_log.last_step, simulation.scenario.steps))
        differences = [
            _find_first_difference(table, saved_log, new_log)
            for table in list_stored_tables(manifest)
        ]
    earliest = min(filter(None, differences), key=lambda difference: difference.step, default=None)

    new_settings = _get_settings(new_log.manifest)
    changes = [
        f"{name} {saved_value} -> {new_settings.get(name)}"
        for name, saved_value in _get_settings(manifest).items()
        if new_settings.get(name) != saved_value
    ]
    return Verification(earliest.message if earliest else None, changes)


class _Difference(NamedTuple):
    step: int
    message: str


def _restore_scenario(manifest: Manifest, overrides: Mapping[str, Any]) -> Scenario:
    table = copy.deepcopy(manifest.scenario)
    for name, defaults in get_former_strategy_defaults(manifest).items():
        table["strategies"][name] = defaults | table["strategies"].get(name, {})
    set_dotted_keys(table, overrides)
    return from_table(table, manifest.details.get("source"))


def _restore_schedules(manifest: Manifest) -> dict[str | None, Schedule]:
    stages_by_arm: dict[str | None, list[Stage]] = {}
    for entry in manifest.strategies:
        stage = Schedule.of(str(entry["label"])).stages[0]
        if not (entry["package"] and stage.is_registered):
            raise InputError(
                f"{stage.label} is not a registered strategy; "
                "to run that code, pass the strategy again (--strategy)"
            )
        stage = attrs.evolve(stage, condition=entry["when"], threshold=entry["at"])
        stages_by_arm.setdefault(entry["arm"], []).append(stage)
    return {arm: Schedule(tuple(stages)) for arm, stages in stages_by_arm.items()}


def _find_first_difference(table: str, saved_log: Log, new_log: Log) -> _Difference | None:
    columns = list_stored_columns(saved_log, table)
    if table == "consumers":  # earlier formats hold the labels, which a run now keeps private
        columns.remove("label")
    for offset in itertools.count(0, BATCH_ROW_COUNT):
        saved_batch, new_batch = (
            scan_stored_table(log, table).select(columns).slice(offset, BATCH_ROW_COUNT).collect()
            for log in (saved_log, new_log)
        )
        if saved_batch.is_empty() and new_batch.is_empty():
            break
        index = _count_equal_leading_rows(saved_batch, new_batch)
        if index < max(len(saved_batch), len(new_batch)):
            saved_row, new_row = (
                batch.row(index, named=True) if index < len(batch) else {}
                for batch in (saved_batch, new_batch)
            )
            step = min(row.get("step", 0) for row in (saved_row, new_row) if row)
            message = (
                f"The events first differ at step {step}, in {table}:\n"
                f"  saved  {_format_row(saved_row)}\n"
                f"  now    {_format_row(new_row)}"
            )
            return _Difference(step, message)
    return None


def _count_equal_leading_rows(left: pl.DataFrame, right: pl.DataFrame) -> int:
    row_count = min(len(left), len(right))
    is_unequal = pl.DataFrame(
        [column.head(row_count).ne_missing(right[column.name].head(row_count)) for column in left]
    )
    first_unequal = pl.any_horizontal(pl.all()).arg_true().first().fill_null(row_count)
    return int(is_unequal.select(first_unequal).item())


def _format_row(row: dict[str, Any]) -> str:
    fields = [f"{name}={value}" for name, value in row.items() if value is not None]
    return " ".join(fields) or "no row"


def _get_settings(manifest: Manifest) -> dict[str, Any]:
    """Return the versions, scenario keys and strategy parameters of `manifest`, by name."""
    settings: dict[str, Any] = manifest.versions | dict(_flatten_table(manifest.scenario))
    for entry in manifest.strategies:
        settings[f"the package of {entry['name']}"] = entry["package"]
        for name, value in entry["parameters"].items():
            settings[f"{entry['name']}.{name}"] = value
    return settings


def _flatten_table(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flatten_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
