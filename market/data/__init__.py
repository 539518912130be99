"""Import a shop's ratings, orders or impressions as an event log. See docs/guides/importing.md.

The entry points, `history_import` and `impression_import`, share the stages in `loading`:

1. `readers` and `text_files` read `tables`, which `query`, `nesting` and `joining` reshape.
2. The `rules` complete each table's `column_mapping`, from the `columns`' headers and values.
3. `rows` converts the mapped columns to typed rows.

A history then passes through `statuses`, `discounts`, `times`, `ids`, `ratings` or `orders`,
`catalog` and `segments`, and `recording` writes the log.

No stage stops at a question. It records the question in the `import_report`, and continues with
the first answer, so that one error lists every question. The report also counts what is dropped.
"""
