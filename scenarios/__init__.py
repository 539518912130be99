"""The bundled scenarios, and the papers' studies as scripts on the public API."""
