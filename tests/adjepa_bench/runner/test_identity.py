"""A result belongs to the code that produced it, and is reused only for that code."""

import importlib
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import adjepa_bench
from adjepa_baselines.anchored.model import Anchored
from adjepa_bench import CellsFailed, UsageError, WorldModel
from adjepa_bench.models.registry import find_model
from adjepa_bench.runner.compute import Compute
from adjepa_bench.runner.plan import plan_cells, resolve_models

EDIT_DURING_TRAINING = """
    def after_step(self):
        path = Path({path!r})
        path.write_text(path.read_text().replace("3", "5"))
"""


@pytest.fixture
def is_run_again(run_tiny, capsys):
    def run(model, **options):
        capsys.readouterr()
        run_tiny(model, **options)
        return "done:" in capsys.readouterr().err

    return run


@pytest.fixture
def get_behavior(tiny_task):
    def get(model, threads=1):
        compute = Compute("cpu", threads=threads)
        (planned,) = plan_cells(
            resolve_models(model), [tiny_task], [0], "smoke", {}, compute, False
        )
        return planned.identity["model_behavior"]

    return get


def test_registered_model_is_identified_by_version_and_its_subclass_by_code(run_tiny):
    (result,) = run_tiny("action-only")
    assert (result.model_version, result.model_source, result.task_version) == (1, "v1", 1)
    sources = set()
    for body in ("pass", "version = 1", "version = 1  # edited"):
        Path("mine.py").write_text(
            f"from {Anchored.__module__} import *\nclass A(Anchored): {body}"
        )
        assert find_model("mine.py:A").get_version() is None
        sources.add(find_model("mine.py:A").get_source())
    assert len(sources - {"v1"}) == 3


def test_version_of_a_baseline_is_part_of_its_subclasses(fast_options, monkeypatch):
    Path("sub.py").write_text(
        "from adjepa_baselines.anchored.model import Anchored\nclass Mine(Anchored): pass\n"
    )
    released_hashes = {"anchored": "b9628f7656b41f4a", "sub.py:Mine": "1ea40cae8f203e50"}
    models = {find_model(name): source for name, source in released_hashes.items()}
    current = {model: model.get_source() for model in models}
    assert all(model.matches_source(source) for model, source in models.items())
    assert not find_model("centered").matches_source(released_hashes["anchored"])
    monkeypatch.setattr(Anchored, "version", 2)
    assert not any(m.matches_source(s) for m, s in [*models.items(), *current.items()])


def test_new_task_version_runs_again(tiny_task, fast_options):
    for version in (1, 2):
        task = replace(tiny_task, version=version)
        assert adjepa_bench.run("action-only", task, **fast_options)[0].task_version == version


def test_cell_runs_again_only_after_a_change_and_old_result_is_kept(write_model, is_run_again):
    write_model("my_helpers.py")
    Path("mine.py").write_text("from my_helpers import Model\nclass Mine(Model): pass\n")
    assert is_run_again("mine.py:Mine") and not is_run_again("mine.py:Mine")
    for edited in ("my_helpers.py", "mine.py"):
        with Path(edited).open("a") as file:
            file.write("# changed\n")
        assert is_run_again("mine.py:Mine") and not is_run_again("mine.py:Mine")
    next(Path("runs").glob("mine*/*/*/weights.safetensors")).write_bytes(b"truncated")
    assert is_run_again("mine.py:Mine")
    assert len(adjepa_bench.read_results("runs")) == 1
    assert len(list(Path("runs/.superseded").iterdir())) == 3


def test_files_with_one_name_keep_separate_results(write_model, run_tiny, is_run_again, tmp_path):
    first, second = write_model("v1/model.py", 2), write_model("v2/model.py", 3)
    results = run_tiny(first) + run_tiny(second)
    assert [(r.model, r.latent_size) for r in results] == [("model.py:Model", 2), (second, 3)]
    assert run_tiny([second, first]) == results[::-1]
    (difference,) = adjepa_bench.compare(first, second, scores=("sight",))
    assert [difference.a, difference.b] == [result.scores["sight"] for result in results]
    with pytest.raises(UsageError, match="of another file"):
        adjepa_bench.compare(write_model("v3/model.py"), second)
    files = [path for path in Path("runs").rglob("*") if path.is_file()]
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in files)


def test_equal_files_with_different_helpers_get_their_own_helper(write_model, run_tiny):
    lazy_import = "    def get_features(self, z):\n        from utils import WIDTH\n"
    lazy_import += "        return z[:, :WIDTH]\n"
    models = [write_model(f"{width}/model.py", 4, lazy_import) for width in (2, 3)]
    for width in (2, 3):
        Path(f"{width}/utils.py").write_text(f"WIDTH = {width}")
    assert [result.latent_size for result in run_tiny(models)] == [2, 3]


@pytest.mark.parametrize("out", ["runs", "../scratch"])
def test_moved_project_keeps_its_results(write_model, is_run_again, monkeypatch, tmp_path, out):
    for version in (1, 2):
        write_model(f"project/v{version}/model.py", version)
    models = ["v1/model.py:Model", "v2/model.py:Model"]
    monkeypatch.chdir("project")
    assert is_run_again(models, out=out)
    move = shutil.copytree if out == "runs" else shutil.move
    move(tmp_path / "project", tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved")
    assert not is_run_again(models[::-1], out=out)


@pytest.mark.parametrize("edited", ["mine.py", "sizes.py"])
def test_file_saved_during_a_sweep_does_not_change_it(write_model, run_tiny, edited):
    Path("sizes.py").write_text("WIDTH = 3")
    suffix = EDIT_DURING_TRAINING.format(path=edited)
    suffix += "def get_width():\n    import sizes\n    return sizes.WIDTH + 3\n"
    results = run_tiny(write_model("mine.py", "get_width()", suffix), seed=[0, 1])
    assert "3" not in Path(edited).read_text()
    assert [result.latent_size for result in results] == [6, 6]
    assert results[0].model_source == results[1].model_source


def test_data_file_saved_during_a_sweep_fails_the_later_cells(write_model, run_tiny):
    Path("width").write_text("3")
    suffix = EDIT_DURING_TRAINING.format(path="width")
    model = write_model("mine.py", "int(Path('width').read_text())", suffix)
    with pytest.raises(CellsFailed, match=r"seed 1: .* changed since the sweep began") as raised:
        run_tiny(model, seed=[0, 1])
    assert [result.latent_size for result in raised.value.results] == [3]
    assert [result.latent_size for result in run_tiny(model, seed=[0, 1])] == [5, 5]


@pytest.mark.parametrize(
    "body",
    [
        "def encode(self, obs, actions): return VALUE * Model.encode(self, obs, actions)",
        "def predict(self, z, action): return VALUE * z",
        "def loss(self, batch): return VALUE * Model.loss(self, batch)",
        "learning_rate = VALUE",
        "def __init__(self, *args): super().__init__(*args); self.options = {'decay': VALUE}",
        "def make_optimizer(self): return torch.optim.SGD(self.parameters(), weight_decay=VALUE)",
    ],
)
def test_behavior_detects_an_edited_data_file(write_model, get_behavior, body):
    write_model(
        "mine.py", 2, f"VALUE = float(Path('value').read_text())\nclass A(Model):\n  {body}"
    )
    behaviors = []
    for value in ("0.5", "0.5", "0.51"):
        Path("value").write_text(value)
        behaviors.append(get_behavior("mine.py:A"))
    assert behaviors[0] == behaviors[1] and not behaviors[0].matches(behaviors[2])


def test_behavior_ignores_timestamps_and_unseeded_draws(write_model, get_behavior):
    suffix = """
import numpy, time
class A(Model):
    def loss(self, batch):
        return super().loss(batch) + numpy.random.default_rng().random()
    def __init__(self, *args):
        super().__init__(*args)
        self.start = time.perf_counter() % 1
"""
    write_model("mine.py", 2, suffix)
    first, second = (get_behavior("mine.py:A", threads) for threads in (1, 2))
    assert first == second and "predict positive" in first.outputs


def test_class_imported_before_an_edit_is_not_stored_as_the_new_code(
    write_model, run_tiny, monkeypatch, tmp_path
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_model("imported_model.py", 2)
    module = importlib.import_module("imported_model")
    write_model("imported_model.py", 3)
    (before_reload,) = run_tiny(module.Model)
    (after_reload,) = run_tiny(importlib.reload(module).Model)
    del sys.modules["imported_model"]
    assert (before_reload.latent_size, after_reload.latent_size) == (2, 3)
    assert before_reload.model_source != after_reload.model_source
    assert after_reload.model_source == find_model("imported_model.py:Model").get_source()


def test_classes_made_in_a_function_have_distinct_identities(run_tiny):
    def make_class(width):
        class Local(WorldModel):
            def encode(self, obs, actions):
                return obs[:, 0, :width]

            def predict(self, z, action):
                return z

        return Local

    assert [run_tiny(make_class(width))[0].latent_size for width in (2, 3)] == [2, 3]


def test_script_with_its_own_model_and_environment_runs_in_workers(examples, write_model):
    suffix = (examples / "envs.py").read_text()
    suffix += """
from adjepa_bench import run
results = run(Model, "Walk-v0", seed=[0, 1], jobs=2, budget="smoke", controls=False)
print(results[0].model_source, results[0].data_fingerprint)
"""
    processes = []
    for edit in ("", "", "EDITED = True"):
        write_model("script.py", 2, suffix + edit)
        jobs = "jobs=1" if edit else "jobs=2"  # Workers take seconds to start.
        Path("script.py").write_text(Path("script.py").read_text().replace("jobs=2", jobs))
        command = [sys.executable, "script.py"]
        processes.append(subprocess.run(command, capture_output=True, text=True))
    assert ["done:" in p.stderr for p in processes] == [True, False, True], processes[0].stderr
    assert not set(processes[0].stdout.split()) & set(processes[2].stdout.split())


def test_edited_environment_is_collected_again(cli, examples):
    source = (examples / "envs.py").read_text()
    scores = []
    for text in (source, source.replace("0.1 * np.cos(self.state[1])", "0.1 * (action - 1)")):
        Path("my_envs.py").write_text(text)
        arguments = ("--task", "my_envs.py:Walk-v0", "--budget", "smoke", "--no-controls", "--json")
        (result,) = cli("run", "--model", "action-only", *arguments).json()
        scores.append(result["scores"]["reject"])
    assert scores[0] < 0.1 and scores[1] > 0.99
