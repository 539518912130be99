"""Scenario configuration: the schema, its TOML form, overrides and the memory estimate."""
