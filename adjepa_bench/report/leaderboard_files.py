"""Write the generated files of a leaderboards directory, and no other file."""

import re
from pathlib import Path

from adjepa_bench.errors import UsageError
from adjepa_bench.leaderboard.entries import Entry
from adjepa_bench.leaderboard.protocols import RULES_BY_PROTOCOL
from adjepa_bench.protocol import PROTOCOL_VERSION
from adjepa_bench.report.leaderboard import get_archive_directory, render_pages
from adjepa_bench.utils.files import ensure_writable_directory, write_atomic

# How each generated file begins, in this and every earlier release.
_SIGNATURES = {
    "README.md": rb"# Leaderboards[^\n]*\s+`adjepa-bench leaderboard` writes this page",
    "index.html": rb"<!doctype html>.{,200}<title>adjepa-bench leaderboards",
    "leaderboard.tex": rb"% Written by `adjepa-bench leaderboard`",
    "leaderboard.csv": rb"\xef\xbb\xbfprotocol,budget,scope,ranked_by,standing,tied,model,",
}


def find_stale_files(directory: Path, entries: list[Entry]) -> list[Path]:
    """Return the files in `directory` that `write_files` would create, change or delete."""
    return [
        path
        for path, text in _render_files(directory, entries).items()
        if text != (path.read_text("utf-8", errors="replace") if path.is_file() else None)
    ]


def write_files(directory: Path, entries: list[Entry]) -> list[Path]:
    """Write the current protocol's pages, and an archive for each earlier one that has results.

    Args:
        directory: The leaderboards directory.
        entries: Its entries, which satisfy the rules.

    Returns:
        The paths that were written.

    Raises:
        UsageError: If a path holds a file that was not generated. Nothing is written.
    """
    files = _render_files(directory, entries)
    if conflicts := [str(path) for path in files if path.exists() and not _is_generated(path)]:
        raise UsageError(
            f"will not replace {', '.join(conflicts)}, which `adjepa-bench leaderboard` did not "
            "generate. Move them, or keep entries/ in another directory"
        )
    for path, text in files.items():
        if text is None:
            path.unlink()
        else:
            write_atomic(ensure_writable_directory(path.parent) / path.name, text)
    return [path for path, text in files.items() if text is not None]


def _render_files(directory: Path, entries: list[Entry]) -> dict[Path, str | None]:
    """Return each file's text, or None for a generated archive whose results have been removed."""
    files: dict[Path, str | None] = {
        directory / name: text for name, text in render_pages(entries, PROTOCOL_VERSION).items()
    }
    protocols = {result.protocol_version for entry in entries for result in entry.results.values()}
    for protocol in RULES_BY_PROTOCOL.keys() - {PROTOCOL_VERSION}:
        archive = directory / get_archive_directory(protocol)
        if protocol in protocols:
            files |= {
                archive / name: text for name, text in render_pages(entries, protocol).items()
            }
        else:
            files |= dict.fromkeys(filter(_is_generated, (archive / name for name in _SIGNATURES)))
    return files


def _is_generated(path: Path) -> bool:
    return path.is_file() and bool(re.match(_SIGNATURES[path.name], path.read_bytes(), re.DOTALL))
