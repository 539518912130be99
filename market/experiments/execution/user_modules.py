"""Classifying the imported modules as the user's code or as libraries."""

import dis
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import resolve_name
from types import CodeType, ModuleType
from typing import Any, Self

import attrs

from strategies._utils.plugin_files import get_module_file, is_library_file
from strategies._utils.plugins import METRICS
from strategies.registry import STRATEGIES


@attrs.define
class UserModules:
    """The imported modules of scripts, plugin files and installed plugins.

    Attributes:
        plugin_packages: The top-level names of the packages that register a strategy or a metric.
        copyable: The modules of pure Python packages, by name. They are sent to workers by value.
        compiled: The modules of packages with an extension module, by name. Workers import them.
    """

    plugin_packages: set[str]
    copyable: dict[str, ModuleType] = attrs.field(factory=dict)
    compiled: dict[str, ModuleType] = attrs.field(factory=dict)

    @classmethod
    def from_sys_modules(cls) -> Self:
        """Classify the modules that are imported at this moment."""
        entries = STRATEGIES.list_third_party_entry_points()
        entries += METRICS.list_third_party_entry_points()
        result = cls({_get_package(entry.module) for entry in entries})
        modules = {
            name: module
            for name, module in list(sys.modules.items())
            if type(module) is ModuleType
            and vars(module).get("__name__") == name != "__main__"
            and result.is_copyable(vars(module))
        }
        compiled_packages = {
            _get_package(name)
            for name, module in modules.items()
            if get_module_file(vars(module)).endswith(tuple(EXTENSION_SUFFIXES))
        }
        for name, module in modules.items():
            group = result.compiled if _get_package(name) in compiled_packages else result.copyable
            group[name] = module
        return result

    def is_copyable(self, namespace: Mapping[str, Any]) -> bool:
        """Return whether these are the globals of user code that is sent to workers by value."""
        name = str(namespace.get("__name__"))
        file = get_module_file(namespace)
        if not file:
            return name == "__main__"  # a notebook or an interactive session
        if name in self.compiled:
            return False
        return not is_library_file(file) or self.is_installed_plugin(name)

    def is_installed_plugin(self, module_name: str) -> bool:
        """Return whether the module is in a package that registers a strategy or a metric."""
        return _get_package(module_name) in self.plugin_packages


def iter_imported_names(code: CodeType, package: str | None) -> Iterator[str]:
    """Yield the absolute names of the modules that a function of `package` may import when called.

    Its string constants count too, because it may pass them to `importlib.import_module`.
    """
    names = [constant for constant in code.co_consts if isinstance(constant, str)]
    instructions = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, members = (operand.argval for operand in instructions[index - 2 : index])
            name = "." * level + instruction.argval
            separator = "." if instruction.argval else ""  # none in `from . import member`
            names += [name, *(name + separator + member for member in members or ())]
    for name in names:
        with suppress(ImportError):  # a string that starts with a dot need not be a valid name
            yield resolve_name(name, package)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_imported_names(constant, package)


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]
