"""Reading a log. Nothing in its files is ever executed."""

import json
import warnings
import zlib
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import cattrs
import polars as pl

from market.log.migrations import list_stored_tables, migrate_manifest, migrate_table
from market.log.schema import (
    FORMAT_VERSION,
    MANIFEST_FILE,
    TABLES,
    ChangeType,
    Manifest,
    get_part_path,
)
from strategies._utils.errors import InputError, make_unknown_name_error


class IncompleteLog(UserWarning):
    """The log holds only the first steps of its run."""


class Log:
    """The events of a run or an import, as Polars frames.

    Attributes:
        manifest: The log's metadata.
        folder: The directory of its files, or None if it is in memory.
    """

    def __init__(
        self,
        manifest: Manifest,
        folder: Path | None,
        frames: Mapping[str, Sequence[pl.DataFrame | pl.LazyFrame]] | None = None,
    ) -> None:
        """Wrap the files in `folder`, or else `frames`, which holds the parts of each table."""
        self.manifest: Manifest = manifest
        self.folder: Path | None = folder
        self._frames = frames or {}
        self._verified_paths: dict[str, list[Path]] = {}

    def scan(self, table: str) -> pl.LazyFrame:
        """Scan a table lazily, so that a query need not load all of it.

        Raises:
            InputError: If `table` is unknown, or one of its files is missing or damaged.
        """
        rows = scan_stored_table(self, table)
        if table == "items" and self.manifest.launches_in_changes:
            return _apply_launches(rows, self.scan("changes"))
        return rows

    @cached_property
    def consumers(self) -> pl.DataFrame:
        """A row for each consumer, in id order."""
        return self.scan("consumers").collect()

    @cached_property
    def items(self) -> pl.DataFrame:
        """A row for each item, in id order."""
        return self.scan("items").collect()

    @property
    def visits(self) -> pl.DataFrame:
        """A row for each visit."""
        return self.scan("visits").collect()

    @property
    def impressions(self) -> pl.DataFrame:
        """A row for each item on each slate."""
        return self.scan("impressions").collect()

    @property
    def purchases(self) -> pl.DataFrame:
        """A row for each purchased item. Prior purchases are at step 0."""
        return self.scan("purchases").collect()

    @property
    def switches(self) -> pl.DataFrame:
        """A row for each step on which a strategy started to serve."""
        return self.scan("switches").collect()

    @property
    def changes(self) -> pl.DataFrame:
        """A row for each change to the world."""
        return self.scan("changes").collect()

    @property
    def complete(self) -> bool:
        """Whether the run finished."""
        return self.manifest.complete

    @property
    def last_step(self) -> int:
        """The last step that the log holds."""
        return max(0, self.manifest.last_step)

    def verify(self) -> None:
        """Raise `InputError` if any file is missing or damaged. `scan` checks only its table."""
        for table in TABLES:
            self.scan(table)

    def __repr__(self) -> str:
        steps = f"{self.last_step} of {self.manifest.steps} steps"
        return f"<Log of {self.manifest.name}, {steps}, in {self.folder or 'memory'}>"

    def _scan_files(self, directory: Path, table: str) -> pl.LazyFrame:
        """Scan a table's Parquet parts, and verify their checksums on first use."""
        if table not in self._verified_paths:
            checksums = self.manifest.checksums[table]
            paths = [get_part_path(directory, table, index) for index in range(len(checksums))]
            for path, checksum in zip(paths, checksums, strict=True):
                if not path.is_file() or zlib.crc32(path.read_bytes()) != checksum:
                    raise _make_file_error(path)
            self._verified_paths[table] = paths
        return pl.scan_parquet(self._verified_paths[table], glob=False, hive_partitioning=False)


LogLike = Log | str | Path


def read_log(log: LogLike) -> Log:
    """Open a saved log, with an `IncompleteLog` warning if its run did not finish.

    Args:
        log: The log's directory. A `Log` is returned unchanged.

    Raises:
        InputError: If the manifest is invalid, or a file that it lists is missing.
    """
    if isinstance(log, Log):
        return log
    directory = Path(log).absolute()
    manifest = read_manifest(Path(log))
    for table, checksums in manifest.checksums.items():
        for index in range(len(checksums)):
            path = get_part_path(directory, table, index)
            if not path.is_file():
                raise _make_file_error(path)
    saved_log = Log(manifest, directory)
    if not saved_log.complete:
        warnings.warn(
            f"{log} is incomplete: it holds {saved_log.last_step} of {manifest.steps} steps "
            f"({manifest.error or 'it is still running, or was stopped'}). "
            "Results cover those steps only; for the rest, run it again into a new directory.",
            IncompleteLog,
            stacklevel=2,
        )
    return saved_log


def read_manifest(directory: Path) -> Manifest:
    """Read, migrate and validate the manifest of the log in `directory`.

    Raises:
        InputError: If the manifest is missing, damaged or in a newer format.
    """
    path = directory / MANIFEST_FILE
    if not path.is_file():
        raise InputError(f"{directory} is not a log directory: it has no {MANIFEST_FILE}")
    try:
        fields = json.loads(path.read_bytes())
        version = int(fields["format"])
        if version <= FORMAT_VERSION:
            migrate_manifest(fields)
            manifest = cattrs.structure(fields, Manifest)
    except (ValueError, TypeError, KeyError, RecursionError, cattrs.BaseValidationError):
        raise _make_file_error(path) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory} is in log format {version}, and this recmarket reads up to "
            f"{FORMAT_VERSION}; upgrade recmarket"
        )
    if manifest.last_step >= 0 and not all(
        map(manifest.checksums.get, list_stored_tables(manifest))
    ):
        raise _make_file_error(path)
    return manifest


def scan_stored_table(log: Log, table: str) -> pl.LazyFrame:
    """Scan a table as the writer stores it: migrated, but with no values from other tables."""
    if table not in TABLES:
        raise make_unknown_name_error("table", table, TABLES)
    if log.folder is not None and table in log.manifest.checksums:
        return migrate_table(table, partial(log._scan_files, log.folder), log.manifest)
    frames = log._frames.get(table) or [pl.DataFrame(schema=TABLES[table])]
    return pl.concat([frame.lazy() for frame in frames], how="diagonal")


def list_stored_columns(log: Log, table: str) -> list[str]:
    """Return the columns that the log's writer knew, without those that a migration adds."""
    rows = log.scan(table) if log.folder is None else log._scan_files(log.folder, table)
    return rows.collect_schema().names()


def _apply_launches(items: pl.LazyFrame, changes: pl.LazyFrame) -> pl.LazyFrame:
    """Set `launched` for the items that a dynamic launched, which go on sale on the next step."""
    launches = changes.filter(change=ChangeType.LAUNCHED)
    launches = launches.select("item", launch_step=pl.col("step") + 1)
    items = items.join(launches, "item", "left", maintain_order="left")
    return items.with_columns(launched=pl.coalesce("launch_step", "launched")).drop("launch_step")


def _make_file_error(path: Path) -> InputError:
    state = "damaged" if path.exists() else "missing"
    return InputError(f"{path} is {state}; copy the directory again, or repeat the run")
