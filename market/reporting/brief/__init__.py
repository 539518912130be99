"""The brief: a study as one printable page, for a reader who does not know recmarket.

It reads only the study's directory, so it runs no strategy and never sees a real consumer's id.
"""
