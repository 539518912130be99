"""What people read: terminal output, HTML reports and charts.

Each kind of result has one summary, a `Document` that `document.render_text` prints. `pages` adds
the charts and the detailed sections to that document, and `html` renders it as a report.
"""
