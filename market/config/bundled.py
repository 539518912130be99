"""An alias of the package `scenarios`, which a user's `scenarios.py` cannot shadow."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "scenarios")]
