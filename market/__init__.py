"""A market simulator for recommender systems: scenarios, runs, event logs and their analysis."""

from importlib.util import find_spec
from pathlib import Path

import lazy_loader

_spec = find_spec("strategies")
if _spec and Path(str(_spec.origin)).parent != Path(__file__).parents[1] / "strategies":
    _origin = Path(str(_spec.origin))
    raise ImportError(
        f"{_origin.parent if _spec.submodule_search_locations else _origin} hides recmarket's "
        "package `strategies`; give it another name, such as my_strategies"
    )

# The public names are listed in __init__.pyi, and imported on first use to keep start-up short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
