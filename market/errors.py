"""The errors under their public names."""

from strategies._utils.errors import InputError, RunError

__all__ = ["InputError", "RunError"]
