"""Format scores, and align text in columns."""

from collections.abc import Sequence

from rich.cells import cell_len

from adjepa_bench.results.score_specs import is_lower_better
from adjepa_bench.utils.text import escape_control_characters

_MAX_FIXED_POINT = 1e5


def format_score(value: float | None, digits: int = 2) -> str:
    """Return `value` with `digits` decimals and no negative zero, or "-" for None."""
    if value is None:
        return "-"
    # The R² of a rollout that diverges can have dozens of digits.
    return f"{value:z.{digits}f}" if abs(value) < _MAX_FIXED_POINT else f"{value:.0e}"


def format_score_heading(name: str) -> str:
    """Return `name`, followed by an arrow if lower values are better."""
    return name + " ↓" * is_lower_better(name)


def format_text_table(rows: Sequence[Sequence[str]], left_column_count: int = 1) -> str:
    """Return `rows` in columns, with a rule below the first and no control character.

    Rich's tables are too slow for thousands of rows, and truncate numbers in a narrow terminal.

    Args:
        rows: The headings, then the cells.
        left_column_count: The number of leading columns to align left. The rest align right.
    """
    rows = [list(map(escape_control_characters, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad_cell(index: int, text: str) -> str:
        padding = " " * (widths[index] - cell_len(text))
        return text + padding if index < left_column_count else padding + text

    lines = ["   ".join(pad_cell(*cell) for cell in enumerate(row)).rstrip() for row in rows]
    return "\n".join([lines[0], "─" * (sum(widths) + 3 * (len(widths) - 1)), *lines[1:]])
