"""Recommendation strategies: the protocol, the history that they learn from, and the built-ins."""

import lazy_loader

# The public names are listed in __init__.pyi, and imported on first use to keep start-up short.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
