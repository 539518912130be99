"""Numba decorators for kernels: compiled inner loops whose length varies by consumer."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])

# No kernel is called from C, and the C wrapper takes time to compile.
_JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_PROJECT_ROOT = Path(__file__).parents[2]
_PROJECT_IMPORT = re.compile(r"^(?:from|import) ((?:strategies|market)\b[\w.]*)", re.MULTILINE)


def jit_cached(function: Function) -> Function:
    """Compile `function` on first use, to run without the GIL, and cache its code on disk."""
    # Numba invalidates its cache only when the kernel's file changes, but the machine code also
    # contains imported functions, constants and tuples. Cache files are named after `__qualname__`.
    function.__qualname__ += "_" + _hash_sources(function.__module__)
    kernel = numba.njit(function, nogil=True, **_JIT_OPTIONS)
    with suppress(RuntimeError):  # no cache directory is writable, so every process compiles
        kernel.enable_caching()
    return cast(Function, kernel)


def jit_inline(function: Function) -> Function:
    """Inline `function` into the kernels that call it, which avoids compiling it separately."""
    return cast(Function, numba.njit(function, inline="always", **_JIT_OPTIONS))


@cache
def _hash_sources(module: str) -> str:
    """Hash the source of `module` and of its transitive imports within this project."""
    modules = [module]
    for name in modules:
        modules += sorted(set(_PROJECT_IMPORT.findall(_read_source(name))) - set(modules))
    return hashlib.sha256("".join(map(_read_source, modules)).encode()).hexdigest()[:12]


@cache
def _read_source(module: str) -> str:
    """Read a module, or every file of a package, since an import from it may refer to any."""
    path = _PROJECT_ROOT.joinpath(*module.split("."))
    files = sorted(path.glob("*.py")) if path.is_dir() else [path.with_suffix(".py")]
    return "".join(file.read_text("utf-8") for file in files)
