"""Identifying a run by its description, and recognizing a finished run on disk."""

import hashlib
import io
import json
import pickle
import re
import sys
from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import requires
from pathlib import Path
from types import FunctionType
from typing import Any

import cloudpickle
import joblib

from market.config.serialization import get_object_parameters, to_table
from market.log.reader import read_log
from market.log.schema import MANIFEST_FILE
from market.simulation.provenance import get_simple_parameters, get_versions
from market.simulation.run_config import RunConfig
from strategies._utils.plugin_files import RECMARKET_DIRECTORIES, is_library_file
from strategies._utils.plugins import is_recmarket_file
from strategies.registry import STRATEGIES
from strategies.spec import Schedule, Stage

MARKER_FILE = "finished.json"

_KEYS_WITHOUT_EFFECT = ("name", "description", "objective", "sensitivity")  # on a run's events
_DATA_PACKAGES = {"numpy", "scipy", "polars", *sys.stdlib_module_names}  # may hold trained state


class RunDescription:
    """A description of everything that determines a run except its seed.

    Built-in parts are described completely. User code is described by its name and its plain
    parameters only, so equal descriptions with user code may belong to different runs.

    Attributes:
        has_user_code: Whether any part is the user's or a third-party plugin.
        plugin_modules: The modules of the third-party strategies that the run loads by name.
        digest: A hash of the description and of the software versions.
    """

    def __init__(self, *parts: Any) -> None:
        self.has_user_code = False
        self.plugin_modules: set[str] = set()
        self._plugins = {entry.name: entry for entry in STRATEGIES.list_third_party_entry_points()}
        description = self._describe([*parts])
        versions = get_software_versions(), _list_dependencies(tuple(sys.path))
        self.digest = _hash_text(json.dumps([versions, description]))

    def _describe(self, value: Any) -> Any:
        """Return `value` as JSON data, and record any user code in it."""
        if value is None or type(value) in (bool, int, float):
            return value
        if type(value) is str:  # it may be a spec, as in `base` and `site.product.strategy`
            for name in self._plugins.keys() & re.findall(r"[\w.-]+", value):
                self.has_user_code = True
                self.plugin_modules.add(self._plugins[name].module)
            return value
        if type(value) is dict:  # the order counts: dynamics are applied in it
            return {str(key): self._describe(entry) for key, entry in value.items()}
        if type(value) in (list, tuple):
            return [self._describe(entry) for entry in value]
        if isinstance(value, RunConfig):
            return self._describe([_get_effective_table(value), value.schedules])
        if isinstance(value, Schedule):
            return self._describe(value.stages)
        if isinstance(value, Stage):
            if isinstance(value.strategy, str) and not value.is_registered:
                self.has_user_code = True
            fields = [value.strategy, value.parameters, value.condition, value.threshold]
            return self._describe(fields)
        if type(value) is partial:
            return self._describe([value.func, value.args, value.keywords])
        return self._describe_object(value)

    def _describe_object(self, value: Any) -> Any:
        if _is_builtin(value):
            return {"hash": joblib.hash(value)}  # which covers trained state
        self.has_user_code = True
        name = getattr(value, "__qualname__", type(value).__qualname__)
        if _is_builtin(type(value)) and not isinstance(value, type | FunctionType):
            return [name, self._describe(get_object_parameters(value))]  # it wraps user code
        return [name, repr(get_simple_parameters(value))]


@cache
def get_software_versions() -> dict[str, str]:
    """Return the versions that a worker must match, with a hash of recmarket's source."""
    files = (file for root in RECMARKET_DIRECTORIES for file in Path(root).rglob("*.py"))
    source = "".join(sorted(file.read_text("utf-8") for file in files))
    return get_versions() | {"recmarket's source": _hash_text(source)}


def list_distributions() -> list[str]:
    """Return the metadata directory of each installed distribution, which holds its version."""
    return sorted({path.name for entry in sys.path for path in Path(entry).glob("*.dist-info")})


def mark_finished(directory: Path, run_name: str, cpu_seconds: float) -> None:
    """Record that the log in `directory` is the complete run called `run_name`.

    The marker also holds the run's CPU cost, so that the logs of equal runs stay equal.
    """
    marker = _create_marker(directory, run_name, cpu_seconds)
    (directory / MARKER_FILE).write_text(json.dumps(marker))


def read_cpu_seconds(directory: Path) -> float:
    """Return the CPU cost that `mark_finished` recorded in `directory`."""
    return float(json.loads((directory / MARKER_FILE).read_bytes())["cpu_seconds"])


def is_reusable(directory: Path) -> bool:
    """Return whether `directory` holds the finished, undamaged run that its name identifies."""
    try:
        marker = json.loads((directory / MARKER_FILE).read_bytes())
        read_log(directory).verify()
        return bool(marker == _create_marker(directory, directory.name, marker["cpu_seconds"]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


def _create_marker(directory: Path, run_name: str, cpu_seconds: float) -> dict[str, Any]:
    manifest_digest = hashlib.sha256((directory / MANIFEST_FILE).read_bytes()).hexdigest()
    return {"run": run_name, "manifest": manifest_digest, "cpu_seconds": cpu_seconds}


def _get_effective_table(config: RunConfig) -> Mapping[str, Any]:
    """Return the scenario's keys that affect the events. Fitted arrays appear as their digest."""
    table: dict[str, Any] = to_table(config.scenario)
    for key in _KEYS_WITHOUT_EFFECT:
        table.pop(key, None)
    for site_table in table["site"], *table["site"]["arms"].values():
        site_table.pop("strategy", None)  # `config.schedules` takes its place
    table["site"]["fixed"] = config.scenario.site.fixed_specs
    specs = *config.schedules.values(), table["site"], table["strategies"]
    if any("oracle" in str(spec) for spec in specs):
        table["objective"] = config.scenario.objective  # which the oracle maximizes
    return table


def _is_builtin(value: Any) -> bool:
    """Return whether all the classes and functions in `value` are recmarket's or hold data."""

    def reject_user_code(part: Any) -> None:
        if not isinstance(part, type | FunctionType):
            return
        file = getattr(sys.modules[part.__module__], "__file__", None)
        is_data = part.__module__.partition(".")[0] in _DATA_PACKAGES
        if file is None:  # built into the interpreter, or defined in a notebook
            is_allowed = is_data
        else:
            is_allowed = is_recmarket_file(file) or (is_data and is_library_file(file))
        if not is_allowed:
            raise pickle.PicklingError(part)

    pickler = cloudpickle.Pickler(io.BytesIO())
    pickler.persistent_id = reject_user_code
    try:
        pickler.dump(value)
    except Exception:
        return False
    return True


@cache
def _list_dependencies(_search_path: tuple[str, ...]) -> list[str]:
    """Return the installed distributions that recmarket requires, including optional ones."""
    requirements = requires("recmarket") or []
    names = {re.split(r"[^\w-]", line)[0].replace("-", "_") for line in requirements}
    return [name for name in list_distributions() if name.partition("-")[0].lower() in names]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
