import sys

from market.reporting.document import (
    Document,
    Explanation,
    Section,
    Table,
    render_text,
    wrap_paragraph,
)


def test_render_text_ends_with_the_answer_and_omits_explanations():
    table = Table.from_records([{"strategy": "a", "market": ""}])
    sections = [Section("Scores", [table, Explanation("How to read it")]), Section("Empty", [])]
    document = Document(
        title="Title", headlines=["Answer"], remarks=["But"], warnings=["Poor"], sections=sections
    )
    assert render_text(document) == "Scores:\nstrategy\na\n\nPoor\n\nAnswer\nBut"


def test_wrap_paragraph_wraps_only_for_a_terminal(monkeypatch):
    paragraph = "item-cf+user-cf@30 is best, and so is user-cf"
    monkeypatch.setenv("COLUMNS", "43")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: False)
    assert wrap_paragraph(paragraph) == paragraph
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert wrap_paragraph(paragraph) == "item-cf+user-cf@30 is best, and so is\nuser-cf"
