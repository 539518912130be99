"""The event log: its schema, writer, reader and migrations."""
