"""Fixtures that write results with chosen scores, submit them and read the boards."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import adjepa_bench

TASK = "Synthetic-Linear-dw2-v0"
CARD = {
    "name": "Modèle",
    "authors": ["Équipe A"],
    "link": "https://example.org/a",
    "source_revision": "abc123",
    "uses_reward": False,
    "outside_data": "",
    "weights": "https://example.org/weights",
}


@pytest.fixture(scope="session")
def real_runs(shared_cache, examples):
    """An output directory with three seeds of the example model `Tiny`."""
    output_directory = shared_cache / "board"
    options = {"budget": "smoke", "controls": False, "jobs": 1, "threads": 1}
    model = f"{examples}/models.py:Tiny"
    adjepa_bench.run(model, TASK, seed=[0, 1, 2], out=output_directory, **options)
    return output_directory


@pytest.fixture
def write_card(cli):
    def write(path="card.toml", **changes):
        fields = (CARD | changes).items()
        text = "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in fields)
        Path(path).write_text(text, "utf-8")
        return text

    return write


@pytest.fixture
def write_results(real_runs, cli):
    """Write results of a model named `model`, with one value of `overall` for each seed."""

    def write(model, overall_values, **changes):
        results = adjepa_bench.read_results(real_runs)
        for result, overall in zip(results, overall_values, strict=False):
            content = result.model_dump() | {"model": model} | changes
            names = ("overall", "effect", "effect_1", "effect_4", "effect_16")
            content["scores"] |= dict.fromkeys(names, overall) | {"sight": 1.0}
            path = Path("runs", model, str(result.seed), "result.json")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(content))
        return Path("runs", model)

    return write


@pytest.fixture
def submit_results(cli, write_card, write_results):
    def submit(model, overall_values, card=None, **changes):
        write_card(**card or {"name": model})
        shutil.rmtree("runs", ignore_errors=True)
        completed = cli("submit", write_results(model, overall_values, **changes))
        assert completed.status == 0, completed.err

    return submit


@pytest.fixture
def edit_result():
    """Change fields of a result file. A dict is merged into the field's current value."""

    def edit(path, **changes):
        content = json.loads(path.read_text())
        for name, value in changes.items():
            content[name] = content[name] | value if isinstance(value, dict) else value
        path.write_text(json.dumps(content))

    return edit


@pytest.fixture
def read_board_rows(cli):
    """Generate the pages, and return the CSV rows of the boards that rank by `overall`."""

    def read(subdirectory=""):
        completed = cli("leaderboard")
        assert completed.status == 0, completed.err
        path = Path("leaderboards", subdirectory, "leaderboard.csv")
        with path.open(encoding="utf-8-sig") as file:
            return [row for row in csv.DictReader(file) if row["ranked_by"] == "overall"]

    return read


@pytest.fixture
def released_entry(cli):
    """A copy of the leaderboards directory that release 0.1.0 wrote, with one verified entry."""
    shutil.copytree(Path(__file__).with_name("released"), "leaderboards")
    (directory,) = Path("leaderboards/entries").iterdir()
    return directory
