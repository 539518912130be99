"""Property-based conformance checks for strategies, whether plugins or built-ins."""

from strategies.testing.checks import Check, CheckFailed, check_strategy, checks_for

__all__ = ["Check", "CheckFailed", "check_strategy", "checks_for"]
