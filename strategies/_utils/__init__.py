"""Utilities that `strategies` and `market` share: errors, arrays, validation, threads, plugins."""
