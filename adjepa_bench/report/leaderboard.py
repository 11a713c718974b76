"""Render one protocol's boards as Markdown, HTML, CSV and LaTeX."""

import csv
import io
from dataclasses import dataclass

from adjepa_bench.leaderboard.entries import Entry
from adjepa_bench.leaderboard.standings import Board, Row, build_boards
from adjepa_bench.protocol import PROTOCOL_VERSION
from adjepa_bench.report import escaping
from adjepa_bench.report.formatting import format_score
from adjepa_bench.report.overview import build_overview
from adjepa_bench.report.pictures import read_pictures
from adjepa_bench.report.templating import render_template
from adjepa_bench.utils.text import escape_control_characters

_TEMPLATES = {
    "README.md": "board.md.j2",
    "index.html": "board.html.j2",
    "leaderboard.tex": "board.tex.j2",
}
# The scores shown beside each ranking score.
_COLUMNS = {
    "overall": ("effect", "sight", "mpc", "leak", "recover", "reject"),
    "control": ("mpc", "control_latent", "mpc_latent", "overall"),
}
_PROTOCOL_1_COLUMNS = _COLUMNS | {"control": ("mpc", "overall")}
# New columns go after `notes`, so that programs can read the earlier columns by position.
_CSV_SCORES = (
    *("overall", "effect", "sight", "mpc", "leak"),
    *("recover", "reject", "separation", "control"),
)
_CSV_TRAILING_SCORES = (
    *("effect_1", "effect_4", "effect_16", "control_latent", "mpc_latent"),
    *("sight_executed", "effect_executed"),
)
# The controls that show what a decoder fitted with executed actions achieves by itself.
_EXECUTED_REFERENCES = ("stale-frame", "blind")


@dataclass(frozen=True)
class _ExecutedTable:
    """The scores through a decoder fitted with executed actions, by model and task."""

    tasks: list[str]
    cells_by_model: dict[str, list[str]]


def get_archive_directory(protocol: int) -> str:
    """Return the subdirectory of the leaderboards directory for an earlier protocol's pages."""
    return f"protocol-{protocol}"


def render_pages(entries: list[Entry], protocol: int) -> dict[str, str]:
    """Render the boards of one protocol.

    Args:
        entries: Entries that satisfy the rules.
        protocol: Results of any other protocol version are left out.

    Returns:
        The text of each file, by file name.
    """
    boards = build_boards(entries, protocol)
    boards_by_budget: dict[str, list[Board]] = {}
    for board in boards:
        boards_by_budget.setdefault(board.budget, []).append(board)
    protocols_by_entry = [{r.protocol_version for r in e.results.values()} for e in entries]
    earlier_protocols = sorted(set().union(*protocols_by_entry) - {PROTOCOL_VERSION})
    context = {
        "protocol": protocol,
        "is_archive": protocol != PROTOCOL_VERSION,
        "archives": {earlier: get_archive_directory(earlier) for earlier in earlier_protocols},
        "boards_by_budget": boards_by_budget,
        "cards": [
            e.card for e, p in zip(entries, protocols_by_entry, strict=True) if protocol in p
        ],
        "columns": _PROTOCOL_1_COLUMNS if protocol == 1 else _COLUMNS,
        "build_executed_table": _build_executed_table,
        "overviews": {
            budget: build_overview(budget_boards, anchor_prefix=str(index))
            for index, (budget, budget_boards) in enumerate(boards_by_budget.items(), start=1)
        },
        "pictures": read_pictures() if protocol == PROTOCOL_VERSION else {},
    }
    files = {name: render_template(template, context) for name, template in _TEMPLATES.items()}
    csv_text = escape_control_characters(_render_csv(boards), keep_newlines=True)
    return files | {"leaderboard.csv": csv_text}


def _build_executed_table(boards: list[Board]) -> _ExecutedTable:
    """List the reference controls first and then the models by name, so that nothing is ranked."""
    task_boards = [board for board in boards if not board.is_suite and board.score == "overall"]
    cells_by_model: dict[str, list[str]] = {}
    for index, board in enumerate(task_boards):
        for row in board.rows:
            cells = cells_by_model.setdefault(row.name, ["-"] * len(task_boards))
            values = (row.scores["sight_executed"], row.scores["effect_executed"])
            cells[index] = " / ".join(map(format_score, values))
    names = sorted(cells_by_model, key=lambda n: (n not in _EXECUTED_REFERENCES, n.casefold()))
    tasks = [board.scope for board in task_boards]
    return _ExecutedTable(tasks, {name: cells_by_model[name] for name in names})


def _render_csv(boards: list[Board]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(
        [
            *("protocol", "budget", "scope", "ranked_by", "standing", "tied"),
            *("model", "authors", "link", "low", "high", *_CSV_SCORES),
            *("tasks", "seeds", "parameters", "latent_size", "train_seconds", "status", "notes"),
            *_CSV_TRAILING_SCORES,
            "trained_on",
        ]
    )
    writer.writerows(_make_csv_row(board, row) for board in boards for row in board.rows)
    return "\ufeff" + text.getvalue()  # Without a byte order mark, Excel does not assume UTF-8.


def _make_csv_row(board: Board, row: Row) -> list[object]:
    def format_values(*values: float | None) -> list[str]:
        return ["" if value is None else format_score(value, 4) for value in values]

    return [
        *(board.protocol, board.budget, board.scope, board.score),
        *(row.standing.lstrip("="), row.standing.startswith("=")),
        *map(escaping.escape_spreadsheet, (row.name, "; ".join(row.card.authors), row.card.link)),
        *format_values(*(row.interval or (None, None)), *map(row.scores.get, _CSV_SCORES)),
        *(row.task_count, row.seed_count, row.parameter_range[1], row.latent_size_range[1]),
        *(round(row.train_seconds), row.status, "; ".join(row.notes)),
        *format_values(*map(row.scores.get, _CSV_TRAILING_SCORES)),
        escaping.escape_spreadsheet(row.trained_on),
    ]
