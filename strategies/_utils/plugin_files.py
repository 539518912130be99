"""Loading a user's `file.py` as a module, with the helper modules in its directory."""

import hashlib
import os
import sys
import sysconfig
from collections.abc import Mapping
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakSet

PLUGIN_MODULE_PREFIX = "recmarket_file_"
HELPERS_ATTRIBUTE = "__helpers__"  # of a plugin's module: the helper modules it imported, by name
RECMARKET_DIRECTORIES = tuple(
    f"{Path(__file__).parents[2] / package}{os.sep}"
    for package in ("market", "strategies", "scenarios")
)

plugin_directories: list[str] = []  # those appended to `sys.path`, the most recently used first
_plugin_modules: WeakSet[ModuleType] = WeakSet()  # imported by a plugin file, not by the script
_sources: dict[Path, bytes] = {}  # as they were when a file in their directory was last loaded


def load_plugin_file(path: Path) -> ModuleType:
    """Execute the file at the absolute `path` as a new module, and import its helpers anew.

    A helper that the script imported itself is shared with the plugin until its file is edited,
    because the script may have set its globals.
    """
    directory = path.parent
    add_plugin_directory(directory)
    shadowed_modules = {}
    # In reverse, because a namespace package looks up its path in its parent.
    for name, module in sorted(_find_helper_candidates(directory).items(), reverse=True):
        file = Path(get_module_file(vars(module)))
        import_root = _get_import_root(name, file)
        if module in _plugin_modules or import_root in plugin_directories or _is_edited(file):
            del sys.modules[name]
        elif import_root != str(directory):
            shadowed_modules[name] = sys.modules.pop(name)
    _sources.update({file: file.read_bytes() for file in directory.glob("*.py") if file.is_file()})

    script_modules = _find_helper_candidates(directory)
    try:
        module = _execute_file(path)
    finally:
        helpers = _find_helper_candidates(directory)
        _plugin_modules.update(helpers[name] for name in helpers.keys() - script_modules.keys())
        sys.modules.update(shadowed_modules)
    setattr(module, HELPERS_ATTRIBUTE, helpers)
    return module


def add_plugin_directory(directory: Path) -> None:
    """Append `directory` to `sys.path`, ahead of other plugins' directories."""
    script_path = [entry for entry in sys.path if entry not in plugin_directories]
    if directory not in [Path(entry).resolve() for entry in script_path]:
        others = [entry for entry in plugin_directories if entry in sys.path]
        plugin_directories[:] = dict.fromkeys([str(directory), *others])
        sys.path[:] = script_path + plugin_directories


def is_plugin_namespace(namespace: Mapping[str, Any]) -> bool:
    """Return whether these are the globals of a plugin file, or of a helper that it imported."""
    if str(namespace.get("__name__")).startswith(PLUGIN_MODULE_PREFIX):
        return True
    module = sys.modules.get(namespace.get("__name__", ""))
    return module is None or module in _plugin_modules or vars(module) is not namespace


@cache
def is_library_file(file: str) -> bool:
    """Return whether `file` belongs to Python, to recmarket or to an installed package."""
    standard_library = sysconfig.get_path("stdlib") + os.sep
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return is_installed or file.startswith((standard_library, *RECMARKET_DIRECTORIES))


def get_module_file(namespace: Mapping[str, Any]) -> str:
    """Return a module's file, a namespace package's directory, or "" if it has neither."""
    return str(namespace.get("__file__") or next(iter(namespace.get("__path__", ())), ""))


def _execute_file(path: Path) -> ModuleType:
    source = path.read_bytes()
    # The name depends on the source alone: Numba's cache stores it, and moves with the directory.
    module = ModuleType(PLUGIN_MODULE_PREFIX + hashlib.sha256(source).hexdigest()[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module

    # A helper takes precedence over the script's modules, but not over a library.
    original_path = list(sys.path)
    libraries = [entry for entry in original_path if is_library_file(entry + os.sep)]
    import_path = list(dict.fromkeys([*libraries, str(path.parent), *original_path]))
    dont_write_bytecode = sys.dont_write_bytecode
    sys.path[:] = import_path
    sys.dont_write_bytecode = True  # cached bytecode hides an edit made within the same second
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in import_path] + original_path
        sys.dont_write_bytecode = dont_write_bytecode
    return module


def _find_helper_candidates(directory: Path) -> dict[str, ModuleType]:
    """Return the user's imported modules that are named like a module or package in `directory`."""
    stems = {entry.stem for entry in directory.iterdir()} - {"__main__"}
    candidates = {}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        if package not in stems:
            continue
        file = get_module_file(vars(module))
        has_source = (directory / f"{package}.py").is_file() or any(
            (directory / package).glob("*.py")
        )
        is_extension = file.endswith(tuple(EXTENSION_SUFFIXES))  # which cannot be imported twice
        if file and has_source and not is_extension and not is_library_file(file):
            candidates[name] = module
    return candidates


def _get_import_root(name: str, file: Path) -> str:
    """Return the directory from which the module `name`, stored in `file`, was imported."""
    location = file.parent if file.stem == "__init__" else file
    return str(location.parents[name.count(".")].resolve())


def _is_edited(file: Path) -> bool:
    return file in _sources and not (file.is_file() and file.read_bytes() == _sources[file])
