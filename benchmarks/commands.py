"""Time each command at a usual size and at ten times that size, in seconds of wall time.

    python benchmarks/commands.py [ROW ...]

Each time includes the start of the process, and each size starts with an empty disk cache. The
commands that read results get 10 and 100 renamed copies of one leaderboard row.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LEADERBOARDS = Path(__file__).parents[1] / "leaderboards"
GRID, CHEETAH = "FourRooms-Distract-n30-v0", "DMC-CheetahRun-Occluded-v0"
MODEL_COUNT = 10


def make_commands(scale):
    """Return each row's arguments, in an order in which each finds its input."""
    seeds = " ".join(map(str, range(scale)))
    sweep = f"run --model centered --budget smoke --seed {seeds}"
    return {
        "help": "--help",
        "list": "list",
        "new": "new my_model.py",
        "check": "check centered",
        "run": sweep,
        "run-finished": sweep,
        "score": f"score --model centered --weights runs/centered/{GRID}/smoke-seed0 "
        f"--budget {'smoke' if scale == 1 else 'quick'} --no-controls --out scored",
        "diagnose": f"diagnose runs/centered/{GRID}/smoke-seed0",
        "show": f"show {CHEETAH} --steps {20 * scale} --out episode.gif",
        "export": f"export {GRID} --budget {'smoke' if scale == 1 else 'quick'} --out data.npz",
        "report": "report results",
        "report-html": "report results --out report.html",
        "compare": "compare model-0 model-1 --out results",
        "submit": "submit results --card cards",
        "verify": "verify",
        "leaderboard": "leaderboard",
    }


def write_results(directory, model_count):
    """Write the results and the card of `residual` under `model_count` other names."""
    card = (LEADERBOARDS / "cards/residual.toml").read_text()
    (directory / "cards").mkdir()
    for name in (f"model-{index}" for index in range(model_count)):
        (directory / f"cards/{name}.toml").write_text(card.replace('"residual"', f'"{name}"'))
        for index, path in enumerate(LEADERBOARDS.glob("entries/residual/*.protocol2.result.json")):
            cell = directory / "results" / name / str(index)
            cell.mkdir(parents=True)
            result = json.loads(path.read_bytes()) | {"model": name}
            (cell / "result.json").write_text(json.dumps(result))


def time_commands(rows, scale):
    """Yield the seconds of each of `rows`."""
    with tempfile.TemporaryDirectory() as directory:
        write_results(Path(directory), MODEL_COUNT * scale)
        environment = os.environ | {"ADJEPA_BENCH_CACHE": f"{directory}/cache"}
        for row in rows:
            arguments = shlex.split(make_commands(scale)[row])
            start = time.perf_counter()
            completed = subprocess.run(
                [sys.executable, "-m", "adjepa_bench", *arguments],
                cwd=directory,
                env=environment,
                capture_output=True,
                text=True,
            )
            if completed.returncode:
                sys.exit(f"{row}: {completed.stdout}{completed.stderr}")
            yield time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=make_commands(1))
    rows = parser.parse_args().rows or list(make_commands(1))
    for row, usual, large in zip(
        rows, time_commands(rows, 1), time_commands(rows, 10), strict=True
    ):
        print(f"{row:<14} {usual:6.1f} s, at ten times the size {large:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
