"""Run the code blocks of the README and the docs, and check their links.

A page's blocks run in order in an empty directory. A block whose first line is a comment that names
a file is saved as that file. Commands run as written, with these exceptions: training gets the
smoke budget, installation is a dry run, and only the README's commands score the controls. Most
pages also get a shorter fit of the decoder, shorter goal episodes, and no plot for each cell.
"""

import csv
import multiprocessing
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import adjepa_bench

REPOSITORY = Path(__file__).parents[1]
README, RECIPES = REPOSITORY / "README.md", REPOSITORY / "docs/architecture.md"
PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")])
BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 400
ONE_CORE = {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "1"}

# Importing torch takes longer than most blocks, so they run in forks of one process that has it.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["adjepa_bench.runner.sweep", "torch._dynamo"])
CHILD_SCRIPT = """
import os, runpy, sys
os.chdir(directory)
os.environ.update(environment)
log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
os.dup2(log, 1), os.dup2(log, 2)
sys.argv = argv
sys.path[:0] = import_paths
if environment.get("SHORTEN_CELLS"):
    from dataclasses import replace
    from adjepa_bench.runner import sweep
    from adjepa_bench.tasks.registry import TASKS
    sweep.save_score_plots = lambda *_: []
    for task in TASKS.values():
        task.budgets["smoke"] = replace(task.budgets["smoke"], decoder_steps=50)
        if task.goal:
            object.__setattr__(task, "goal", replace(task.goal, steps=task.goal.hold_steps or 2))
runpy.run_path(argv[0], run_name="__main__")
"""


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def list_code_blocks(page):
    return [(t.info, t.content) for t in parse_page(page) if t.type == "fence" and t.info != "text"]


def save_if_named(code, directory):
    """Save a block that begins with a comment such as `# model.py`, and return whether it did."""
    if match := re.match(r"# ([\w/]+\.\w+)\n", code):
        (directory / match[1]).write_text(code, "utf-8")
    return bool(match)


def run_bash(code, directory, environment):
    completed = subprocess.run(
        ["bash", "-euc", code],
        cwd=directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert completed.returncode == 0, f"{code}\n{completed.stdout}\n{completed.stderr}"
    return completed.stdout


def run_forked(argv, directory, environment, import_paths=()):
    """Run the Python script `argv[0]` in a new process."""
    log_path = directory.parent / "log.txt"
    variables = {"argv": argv, "directory": directory, "environment": environment}
    variables |= {"log_path": log_path, "import_paths": import_paths}
    process = FORK_SERVER.Process(target=exec, args=(CHILD_SCRIPT, variables))
    process.start()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    assert process.exitcode == 0, f"{argv}\n{log_path.read_text('utf-8')}"


def make_environment(stub_directory, scores_controls):
    """Write the stub commands, and return environment variables that put them on the PATH."""
    stubs = {
        # With PRINT_ARGUMENTS set, it only reports the arguments as the shell expanded them.
        "adjepa-bench": f"""
            case $1 in run | score | export) set -- "$@" --budget smoke ;; esac
            case $1 in run | score) set -- "$@" {"" if scores_controls else "--no-controls"} ;; esac
            [ "$PRINT_ARGUMENTS" ] && exec printf '%s\\n' "$@"
            exec {BIN}/adjepa-bench "$@"
        """,
        "make": f'PATH="$REAL_PATH" exec make --dry-run --directory {REPOSITORY} "$@"',
        "pip": f'cd {REPOSITORY} && exec {BIN}/pip "$@" --dry-run --no-index --no-build-isolation',
        "srun": 'exec "$@"',
    }
    stub_directory.mkdir()
    for name, script in stubs.items():
        (stub_directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (stub_directory / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as server:
        unused_port = server.getsockname()[1]
    return {
        **os.environ,
        **ONE_CORE,
        "PATH": os.pathsep.join([str(stub_directory), str(BIN), os.environ["PATH"]]),
        "REAL_PATH": os.environ["PATH"],
        "SLURM_ARRAY_TASK_ID": "0",
        "SLURM_ARRAY_TASK_COUNT": "100",
        "HOST": "127.0.0.1",
        "PORT": str(unused_port),
    }


def run_page(page, temporary_directory):
    """Run the blocks of `page`, and return the directory in which they ran."""
    (directory := temporary_directory / "user").mkdir()
    (directory / "benchmarks").symlink_to(REPOSITORY / "benchmarks")
    environment = make_environment(temporary_directory / "bin", page.name == "README.md")
    if page.name not in ("README.md", "another-framework.md"):
        environment["SHORTEN_CELLS"] = "1"
    for language, code in list_code_blocks(page):
        if save_if_named(code, directory):
            continue
        assert language in ("python", "bash"), f"mark this block as text:\n{code}"
        lines = code.replace("\\\n", "").splitlines()
        if language == "python":
            (script := temporary_directory / "block.py").write_text(code, "utf-8")
            run_forked([str(script)], directory, environment, [str(directory)])
        elif all(re.fullmatch(r"(adjepa-bench|sed) [^&|;<>]*", line) for line in lines):
            for line in lines:  # They share no shell state.
                output = run_bash(line, directory, environment | {"PRINT_ARGUMENTS": "1"})
                if line.startswith("adjepa-bench"):
                    argv = [str(BIN / "adjepa-bench"), *output.splitlines()]
                    run_forked(argv, directory, environment)
        else:
            run_bash(code, directory, environment)
    return directory


def list_anchors(page):
    """Return the anchors that GitHub gives to the headings of `page`."""
    tokens = parse_page(page)
    headings = (tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open")
    texts = ("".join(child.content for child in heading.children) for heading in headings)
    return [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts]


def get_page_id(page):
    return str(page.relative_to(REPOSITORY))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page != RECIPES and list_code_blocks(page)], ids=get_page_id
)
def test_code_blocks_run(page, tmp_path):
    directory = run_page(page, tmp_path)
    if page.name == "your-model.md":  # It leads from `new` to a verified row.
        board = (directory / "leaderboards/README.md").read_text("utf-8")
        assert re.search(r"\| 1 \| My model \|.*\| verified\b", board)
    if page.name == "another-framework.md":  # Its NumPy weights must give the same score again.
        results = [*map(adjepa_bench.read_results, (directory / "runs", directory / "rescored"))]
        (trained,), (rescored,) = results
        assert trained.scores["overall"] == pytest.approx(rescored.scores["overall"], abs=1e-4)
        assert trained.scores["overall"] > 0.5


def test_recipes_add_a_family_a_score_and_a_distractor(tmp_path):
    for package in ("adjepa_bench", "distractor_envs"):
        shutil.copytree(REPOSITORY / package, tmp_path / package)
    environment = {**os.environ, **ONE_CORE, "PYTHONPATH": str(tmp_path)}
    environment["PATH"] = os.pathsep.join([str(BIN), os.environ["PATH"]])
    output = ""
    for language, code in list_code_blocks(RECIPES):
        if language == "diff":
            header, _, hunks = code.partition("\n")
            path = tmp_path / header.removeprefix("--- ")
            for lines in (hunk.splitlines(keepends=True) for hunk in hunks.split("@@\n")):
                text = path.read_text("utf-8")
                context = "".join(line[1:] for line in lines if not line.startswith("+"))
                assert text.count(context) == 1, context
                path.write_text(text.replace(context, "".join(x[1:] for x in lines)), "utf-8")
        elif not save_if_named(code, tmp_path):
            output += run_bash(code, tmp_path, environment)

    results = {result.model: result for result in adjepa_bench.read_results(tmp_path / "runs")}
    assert {(r.task, r.task_version) for r in results.values()} == {("Rail-v0", 1)}
    assert (
        results["oracle"].scores["overall"] > 0.98 > 0.05 > results["action-only"].scores["overall"]
    )
    assert results["oracle"].scores["worst_error"] < 0.1 and "worst_error ↓" in output
    assert results["action-only"].scores["worst_error"] > 0.4  # It cannot see the position.
    frames = np.load(tmp_path / "scanline.npz")["observations"][0]
    times, white_rows = (frames == 255).all(axis=(2, 3)).nonzero()
    assert len(times) == len(frames) and (np.diff(white_rows) % frames.shape[1] == 1).all()


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_and_anchors_exist(page):
    children = (child for token in parse_page(page) for child in token.children or ())
    links = (child.attrGet("href") or child.attrGet("src") for child in children)
    for link in (link for link in links if link and not re.match(r"\w+:", link)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in list_anchors(target)), link


def test_readme_shows_the_top_of_the_leaderboard():
    shown = re.findall(r"^\| ([^|]+) \| (\d\.\d\d) \|", README.read_text("utf-8"), re.MULTILINE)
    with (REPOSITORY / "leaderboards/leaderboard.csv").open(encoding="utf-8-sig") as file:
        expected = [
            (row["model"], f"{float(row['overall']):.2f}")
            for row in csv.DictReader(file)
            if (row["budget"], row["scope"], row["ranked_by"]) == ("quick", "core", "overall")
            and row["standing"].isdigit()
        ]
    assert shown == expected[: len(shown) or 1]
