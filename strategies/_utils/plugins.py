"""Resolving names to objects: installed entry points, and references to the user's code."""

import contextlib
import importlib
import os
import sys
from collections import defaultdict
from functools import cache, reduce
from importlib.metadata import EntryPoint, distribution, entry_points
from pathlib import Path
from traceback import FrameSummary, extract_tb
from typing import Any

import attrs

from strategies._utils.errors import InputError, make_unknown_name_error
from strategies._utils.plugin_files import (
    RECMARKET_DIRECTORIES,
    add_plugin_directory,
    load_plugin_file,
)


@attrs.frozen
class EntryPointGroup:
    """An entry point group. An entry is imported only when it is requested by name.

    Attributes:
        group: The group's name, such as "recmarket.metrics".
        noun: What error messages call one of its entries.
    """

    group: str
    noun: str

    def list_names(self) -> list[str]:
        """Return the registered names, sorted."""
        return sorted(_find_entry_points(self.group, tuple(sys.path)))

    def list_third_party_entry_points(self) -> list[EntryPoint]:
        """Return the entry points that distributions other than recmarket register."""
        entries_by_name = _find_entry_points(self.group, tuple(sys.path))
        return [
            entry
            for entries in entries_by_name.values()
            for entry in entries
            if entry.module.partition(".")[0] not in ("market", "strategies")
        ]

    def load_builtins(self) -> dict[str, Any]:
        """Load the objects that recmarket itself registers, by name."""
        entries = distribution("recmarket").entry_points.select(group=self.group)
        return {entry.name: entry.load() for entry in entries}

    def get_entry_point(self, name: str) -> EntryPoint:
        """Return the entry point `name`. Raise `InputError` unless there is exactly one."""
        if name not in self.list_names():
            _find_entry_points.cache_clear()  # it may have been installed since the last lookup
        entries = _find_entry_points(self.group, tuple(sys.path)).get(name)
        if not entries:
            raise make_unknown_name_error(self.noun, name, self.list_names())
        if len(entries) > 1:
            packages = " and ".join(sorted(map(_format_distribution, entries)))
            raise InputError(f"{self.noun} {name!r} is registered by {packages}; uninstall one")
        return entries[0]

    def get_distribution(self, name: str) -> str:
        """Return the name and version of the distribution that registers `name`."""
        return _format_distribution(self.get_entry_point(name))

    def load(self, name: str) -> Any:
        """Load the object registered as `name`, which is never treated as a path or a module."""
        entry = self.get_entry_point(name)
        try:
            return entry.load()
        except (Exception, SystemExit) as error:
            package = _format_distribution(entry)
            message = f"{self.noun} {name!r} from {package} failed to load: {error!r}"
            raise InputError(message) from error


METRICS = EntryPointGroup("recmarket.metrics", "metric")


def is_recmarket_file(file: str) -> bool:
    """Return whether the absolute path `file` is in one of recmarket's own packages."""
    return file.startswith(RECMARKET_DIRECTORIES)


def list_external_frames(error: BaseException) -> list[FrameSummary]:
    """Return the traceback of `error` without recmarket's frames and its context managers'."""
    return [
        frame
        for frame in extract_tb(error.__traceback__)
        if not is_recmarket_file(frame.filename) and frame.filename != contextlib.__file__
    ]


def find_user_frame(error: BaseException) -> FrameSummary | None:
    """Return the innermost frame of `error` in the first file outside recmarket, if there is one.

    That file is the user's. Later ones may belong to the libraries that it calls.
    """
    frames = list_external_frames(error)
    return next((frame for frame in frames[::-1] if frame.filename == frames[0].filename), None)


def is_code_reference(name: str) -> bool:
    """Return whether `name` has the form `file.py:Name` or `module:Name`."""
    return ":" in name


def load_code_reference(reference: str) -> Any:
    """Load `file.py:Name` or `module:Name`. A file is executed anew on every call.

    This runs code, so `reference` must come from the user, and never from a scenario or a log.

    Raises:
        InputError: If the file or module is missing, fails to import or lacks the name.
    """
    location, _, name = reference.rpartition(":")
    path = Path(location).expanduser() if location.endswith(".py") else None
    # Unlike `Path.is_file`, this returns False for a name that is too long.
    if path and not os.path.isfile(path):  # noqa: PTH113
        raise InputError(f"there is no file {location}")
    try:
        if path:
            module = load_plugin_file(path.resolve())
        else:
            add_plugin_directory(Path.cwd())
            module = importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise InputError(f"{location} failed to load: {type(error).__name__}: {error}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise make_unknown_name_error(f"name in {location}:", name, public_names) from None


@cache
def _find_entry_points(group: str, _search_path: tuple[str, ...]) -> dict[str, list[EntryPoint]]:
    """Return the group's entry points by name. `_search_path` only serves as the cache key."""
    entries_by_name = defaultdict(list)
    for entry in entry_points(group=group):
        entries_by_name[entry.name].append(entry)
    return dict(entries_by_name)


def _format_distribution(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.module
