"""The on-disk cache of compiled kernels, and its invalidation."""

import shutil
import subprocess
import sys

import pytest

import strategies._kernels

pytestmark = pytest.mark.slow

SOURCES = {
    "__init__.py": "",
    "constants.py": "FACTOR = 2",
    "pairs.py": """
from typing import NamedTuple
from strategies.constants import FACTOR
from strategies._kernels import jit_inline

Pair = NamedTuple("Pair", [("left", int), ("right", int)])

@jit_inline
def scale_left(pair):
    return FACTOR * pair.left
""",
    "main.py": """
from strategies._kernels import jit_cached
from strategies.pairs import Pair, scale_left

@jit_cached
def compute_value(pair):
    return scale_left(pair)

print(compute_value(Pair(1, 10)), len(compute_value.stats.cache_hits))
""",
}


@pytest.fixture
def package_directory(tmp_path):
    """A minimal `strategies` package, with the real decorators and `SOURCES`."""
    directory = tmp_path / "strategies"
    (directory / "_kernels").mkdir(parents=True)
    shutil.copy(strategies._kernels.__file__, directory / "_kernels")
    for name, source in SOURCES.items():
        (directory / name).write_text(source)
    return directory


def run_kernel(package_directory):
    command = [sys.executable, "-B", "-c", "import strategies.main"]
    output = subprocess.check_output(command, cwd=package_directory.parent, text=True)
    value, cache_hits = map(int, output.split())
    return {"value": value, "cache_hits": cache_hits}


def replace_in_sources(package_directory, old, new):
    for path in package_directory.glob("*.py"):
        # Rewriting the file of the kernel could invalidate its cache through the timestamp alone.
        if old in path.read_text():
            path.write_text(path.read_text().replace(old, new))


def test_kernel_recompiles_when_transitive_import_changes(package_directory):
    assert run_kernel(package_directory) == {"value": 2, "cache_hits": 0}
    assert run_kernel(package_directory) == {"value": 2, "cache_hits": 1}
    replace_in_sources(package_directory, "FACTOR = 2", "FACTOR = 3")
    assert run_kernel(package_directory) == {"value": 3, "cache_hits": 0}
    replace_in_sources(package_directory, "Pair", "Both")
    assert run_kernel(package_directory) == {"value": 3, "cache_hits": 0}


def test_kernel_runs_without_writable_cache_directory(package_directory, monkeypatch):
    # Permissions do not apply to root, so occupy the directory's path with a regular file.
    blocked_path = package_directory / "__pycache__"
    blocked_path.touch()
    for name in "HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR":
        monkeypatch.setenv(name, str(blocked_path))
    assert run_kernel(package_directory) == {"value": 2, "cache_hits": 0}
