"""The project's two exception types, and helpers that build their messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

MAX_REPR_LENGTH = 80
MAX_LISTED_NAMES = 50


class InputError(ValueError):
    """Invalid input. The command line prints the message and exits with status 2."""


class RunError(RuntimeError):
    """A run failed before its last step. The log of its completed steps stays readable."""


def make_unknown_name_error(kind: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Build the error for an unknown name, which suggests the closest match or lists all names.

    Args:
        kind: What the name refers to, such as "parameter".
        name: The unknown name.
        valid_names: The names that would be accepted.
    """
    names = sorted(valid_names)
    names_by_key = {valid_name.lower(): valid_name for valid_name in names}
    if matches := get_close_matches(str(name).lower()[:100], names_by_key, n=1):
        hint = f"did you mean {names_by_key[matches[0]]!r}?"
    else:
        if len(names) > MAX_LISTED_NAMES:
            names[MAX_LISTED_NAMES:] = [f"... ({len(names):,} in all)"]
        hint = f"choose from {', '.join(names)}" if names else "there are none"
    return InputError(f"unknown {kind} {truncate_repr(name)}; {hint}")


def truncate_repr(value: object) -> str:
    """Return `repr(value)`, truncated to `MAX_REPR_LENGTH` characters for an error message."""
    if isinstance(value, int) and value.bit_length() > 128:  # repr rejects very long integers
        return f"an integer of {value.bit_length():,} bits"
    text = repr(value)
    return text if len(text) <= MAX_REPR_LENGTH else text[: MAX_REPR_LENGTH - 3] + "..."


@contextmanager
def prefix_errors(context: object) -> Iterator[None]:
    """Prefix the message of any `InputError` in the block with `context`, such as a file or key."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{context}: {error}") from error.__cause__


class wrap_errors:
    """Convert any exception in the block to a `RunError` that names the failed component.

    This is a class because every round enters several, and `contextmanager` is slower to enter.

    Args:
        component: The prefix of the message, such as "strategy popular".
        ignore: An exception type that propagates unchanged.
    """

    def __init__(self, component: str, ignore: type[Exception] | tuple[()] = ()) -> None:
        self._component = component
        self._ignored_type = ignore

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, (Exception, SystemExit)) or isinstance(error, self._ignored_type):
            return
        if isinstance(error, RunError):
            raise RunError(f"{self._component}: {error}") from error.__cause__
        raise RunError(f"{self._component}: {type(error).__name__}: {error}") from error
