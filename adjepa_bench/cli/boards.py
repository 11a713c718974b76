"""Commands that report, compare, submit, verify and rank results."""

import json as json_module
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tyro.conf import Positional

from adjepa_bench.errors import UsageError
from adjepa_bench.protocol import LEADERBOARD_SEEDS, PROTOCOL_VERSION, BudgetName
from adjepa_bench.utils.text import escape_control_characters, format_count

if TYPE_CHECKING:
    from adjepa_bench.leaderboard.entries import Entry


def report(
    results: Positional[tuple[Path, ...]] = (Path("runs"),),
    format: Literal["table", "csv", "tex", "png", "pdf", "svg", "html"] | None = None,
    out: Path | None = None,
    score: tuple[str, ...] = (),
    setting: str | None = None,
    curves: bool = True,
    per_seed: bool = False,
) -> None:
    """Turn results into a table, CSV, LaTeX, a figure or a page, with curves along any setting.

    Args:
        results: Result files, or directories that contain them.
        format: Default: that of the suffix of --out, or else table.
        out: The file to write. It replaces only an earlier report. Default: standard output for
            table, csv and tex, and otherwise report.FORMAT.
        score: The scores to show. Default: overall in curves and figures, also effect, sight,
            control and mpc in tables, and every score in CSV.
        setting: The x axis of the curves, such as task.strength, model.latent-dim or batches.
            Default: the distractor settings that vary, and then the others.
        curves: Whether to look for curves. Without them, a figure has bars for each task.
        per_seed: Give CSV a row for each result, and not for each mean over seeds.
    """
    from adjepa_bench.report import output

    file_format, path = output.resolve_output(format, out)
    if per_seed and file_format != "csv":
        raise UsageError(f"--per-seed needs --format csv, not {file_format}")
    if setting and not curves:
        raise UsageError("--setting selects curves, so it conflicts with --no-curves")
    summary = output.build_report(results, score, setting, curves)
    content = output.render_report(summary, file_format, per_seed)
    if path is None:
        print(content, end="")
        return
    output.write_report(path, file_format, content)
    _print_line(f"Wrote {path}")
    if file_format in output.FIGURE_FORMATS and (count := summary.count_results_off_curves()):
        print(f"Results on no curve, which the figure omits: {count}. --no-curves shows all")


def compare(
    a: Positional[str],
    b: Positional[str],
    out: Path = Path("runs"),
    score: tuple[str, ...] = ("overall", "mpc"),
    json: bool = False,
) -> None:
    """Compare two models on paired seeds, task by task.

    Args:
        a: A model as `run` names it, or a directory that contains one model's results.
        b: The other model, in the same form.
        out: The directory in which to find models by name.
        score: The scores to compare.
        json: Print the differences as JSON.
    """
    from adjepa_bench.report.table import print_differences
    from adjepa_bench.results import comparison

    differences = comparison.compare(a, b, out=out, scores=score)
    if json:
        print(json_module.dumps([vars(difference) for difference in differences], indent=1))
    else:
        _print_line(f"A is {a}; B is {b}")
        print_differences(differences)


def submit(
    results: Positional[tuple[Path, ...]] = (Path("runs"),),
    card: Path = Path("card.toml"),
    model: str | None = None,
    budget: BudgetName | None = None,
    leaderboards: Path = Path("leaderboards"),
    replace: bool = False,
) -> None:
    """Copy results and a model card into the leaderboards directory, for a pull request.

    Args:
        results: Result files, or directories that contain them.
        card: A TOML file with name, authors, link, source_revision, uses_reward, outside_data
            and weights. A directory of files named MODEL.toml submits each of those models.
        model: The model whose results to submit, as `run` names it, if there are several.
        budget: Default: every budget, but smoke only if there is no other.
        leaderboards: The directory to add to.
        replace: Replace the results that the entry already has for the same cells.
    """
    from adjepa_bench.leaderboard import card_directory, submission
    from adjepa_bench.results.schema import read_result_files

    if model and card.is_dir():
        raise UsageError(f"--model needs one card file, but --card {card} is a directory")
    stored = read_result_files(results)
    stored_by_card = {card: stored}
    if card.is_dir():
        stored_by_card, unmatched_models = card_directory.match_cards(card, stored, budget)
        if unmatched_models:
            _print_line(f"Found no results of {', '.join(unmatched_models)}")
    for card_path, candidates in stored_by_card.items():
        directory, packed_count, omitted_count = submission.submit(
            candidates, card_path, leaderboards, model, budget, replace
        )
        _print_line(f"Packed {format_count(packed_count, 'result')} into {directory}")
        if omitted_count:
            print(
                f"Left out {omitted_count} for their budget, protocol or task settings, or for a "
                f"seed outside {LEADERBOARD_SEEDS}"
            )
    print("Next: adjepa-bench verify, then adjepa-bench leaderboard, then commit that directory")


def verify(
    paths: Positional[tuple[Path, ...]] = (Path("leaderboards"),),
    rescore: bool = False,
    weights: Path = Path("runs"),
    model: str | None = None,
    device: str = "auto",
    jobs: int = 1,
    skip_verified: bool = False,
) -> None:
    """Check leaderboard entries. No submitted code runs without --rescore.

    Args:
        paths: The leaderboards directory, or the directories of some entries.
        rescore: Load each model and score its weights again, and then on fresh episodes.
        weights: A directory that contains the weights files, which are found by their hash.
        model: The model's code, unless it is registered: module:Class or file.py:Class.
        device: auto, cpu, mps, cuda or cuda:N.
        jobs: The number of results to rescore in parallel, each in a process with one thread.
        skip_verified: Rescore only the results that rescored.json does not yet confirm.
    """
    if not rescore and (model or skip_verified or jobs != 1):
        raise UsageError("--model, --jobs and --skip-verified need --rescore")
    entries = _read_valid_entries(*paths)
    result_count = sum(len(entry.results) for entry in entries)
    print(f"Valid: {format_count(result_count, 'result')} in {format_count(len(entries), 'entry')}")
    if rescore:
        from adjepa_bench.leaderboard.verification import rescore_entries

        summary = rescore_entries(entries, weights, model, device, jobs, skip_verified)
        print(f"Rescored and verified: {format_count(summary.confirmed_count, 'result')}")
        if summary.earlier_protocol_count:
            print(
                f"Skipped: {format_count(summary.earlier_protocol_count, 'protocol 1 result')}. "
                f"This version computes protocol {PROTOCOL_VERSION} scores only, and keeps "
                "earlier rescoring records"
            )
        _exit_on_problems(summary.problems)


def leaderboard(path: Positional[Path] = Path("leaderboards"), check: bool = False) -> None:
    """Generate the leaderboard's Markdown, HTML, CSV and LaTeX from its entries.

    Args:
        path: The leaderboards directory.
        check: Write nothing, and fail if a generated file is stale.
    """
    from adjepa_bench.report.leaderboard_files import find_stale_files, write_files

    entries = _read_valid_entries(path)
    if entries[0].directory == path:
        raise UsageError(f"{path} is one entry. Pass the directory that contains entries/")
    if check:
        stale_files = find_stale_files(path, entries)
        _exit_on_problems(
            [f"{file} is stale. Run adjepa-bench leaderboard" for file in stale_files]
        )
    else:
        for file in write_files(path, entries):
            _print_line(f"Wrote {file}")


def _read_valid_entries(*paths: Path) -> list[Entry]:
    from adjepa_bench.leaderboard.entries import read_entries
    from adjepa_bench.leaderboard.rules import find_entry_problems

    entries = read_entries(*paths)
    _exit_on_problems([problem for entry in entries for problem in find_entry_problems(entry)])
    return entries


def _print_line(text: str) -> None:
    print(escape_control_characters(text))


def _exit_on_problems(problems: list[str]) -> None:
    for problem in problems:
        print(f"error: {escape_control_characters(problem)}", file=sys.stderr)
    if problems:
        sys.exit(1)
