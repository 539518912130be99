"""Storing the identical files of a study's logs once, such as a fitted market's history."""

import hashlib
import os
from pathlib import Path

MIN_FILE_BYTES = 100_000


class FileDeduplicator:
    """Replaces a log's file with a hard link to an earlier file that has the same content.

    A log's parts never change, so each log stays complete if another is moved or deleted.
    """

    def __init__(self) -> None:
        self._paths_by_digest: dict[bytes, Path] = {}

    def link_duplicates(self, log_directory: Path) -> None:
        """Link the duplicate parts in `log_directory`, and remember the others."""
        for path in log_directory.glob("*/*.parquet"):
            if path.stat().st_size < MIN_FILE_BYTES:
                continue
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
            original = self._paths_by_digest.setdefault(digest, path)
            temporary_path = path.with_suffix(".tmp")
            try:
                if not path.samefile(original):
                    os.link(original, temporary_path)
                    temporary_path.replace(path)
            except OSError:  # the file system has no hard links, or limits their number
                temporary_path.unlink(missing_ok=True)
                self._paths_by_digest[digest] = path
