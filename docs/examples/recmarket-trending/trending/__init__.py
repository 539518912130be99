"""An example recmarket plugin. Its parts are registered in pyproject.toml."""
