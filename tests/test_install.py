"""The package as users get it: installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile

PIP_OFFLINE = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index"]
TRAIN_BRIEFLY = """
import json
from dataclasses import replace
import adjepa_adapters, adjepa_baselines, adjepa_bench, distractor_envs

task = adjepa_bench.get_task("Synthetic-Linear-dw2-v0")
task = replace(task, goal=None, budgets={"smoke": replace(task.get_budget("smoke"), batches=300)})
options = {"budget": "smoke", "controls": False, "jobs": 1, "threads": 1}
results = adjepa_bench.run(["raw-dynamics", "untrained"], task, **options)
paths = [p.__file__ for p in (adjepa_adapters, adjepa_baselines, adjepa_bench, distractor_envs)]
print(json.dumps([paths, [result.scores["overall"] for result in results]]))
"""


def run_command(directory, *command, **variables):
    completed = subprocess.run(
        command, cwd=directory, env=os.environ | variables, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stderr
    return completed.stdout


def commit_working_tree(repository, destination):
    """Copy the files that `git add --all` would commit into a new repository."""
    listing = run_command(repository, "git", "ls-files", "-coz", "--exclude-standard")
    for name in listing.split("\0"):
        if (repository / name).is_file():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(repository / name, destination / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "--all"], ["commit", "--no-gpg-sign", "--message=Test"]):
        run_command(destination, "git", *settings, *arguments)


def test_working_tree_installs_from_git_and_trains_a_model(repository, tmp_path):
    commit_working_tree(repository, clone := tmp_path / "clone")
    venv.create(environment := tmp_path / "venv")
    python, program = environment / "bin/python", environment / "bin/adjepa-bench"
    # It reuses our libraries. Editable installs in a directory added this way stay inactive.
    (site_packages,) = environment.glob("lib/*/site-packages")
    library_paths = [path for path in sys.path if path.endswith("site-packages")]
    (site_packages / "libraries.pth").write_text("\n".join(library_paths))
    install = ["pip", "install", "--ignore-installed", *PIP_OFFLINE, f"git+{clone.as_uri()}"]
    run_command(tmp_path, python, "-m", *install)

    paths, (trained, untrained) = json.loads(run_command(tmp_path, python, "-c", TRAIN_BRIEFLY))
    assert all(path.startswith(str(site_packages)) for path in paths)
    assert trained > 0.5 and untrained < 0.05
    run_command(tmp_path, program, "new", "mine")
    run_command(tmp_path, program, "leaderboard", "--check", repository / "leaderboards")

    # A wheel that is built in the checkout has the same files, so it needs no run of its own.
    run_command(tmp_path, sys.executable, "-m", "pip", "wheel", *PIP_OFFLINE, repository)
    wheel_files = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    installed_files = {
        path.relative_to(site_packages).as_posix()
        for path in site_packages.glob("*/**/*.*")
        if path.suffix != ".pyc" and ".dist-info" not in str(path)
    }
    assert {name for name in wheel_files if ".dist-info" not in name} == installed_files


def test_another_package_registers_a_model_by_entry_point(examples, tmp_path):
    (package := tmp_path / "project/their_models").mkdir(parents=True)
    shutil.copy(examples / "models.py", package / "__init__.py")
    (package.parent / "pyproject.toml").write_text("""
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
[project]
name = "their-models"
version = "1"
[project.entry-points."adjepa_bench.models"]
theirs = "their_models:Tiny"
""")
    target = tmp_path / "installed"
    install = ["pip", "install", *PIP_OFFLINE, "--target", target, package.parent]
    run_command(tmp_path, sys.executable, "-m", *install)

    def run_program(*arguments):
        command = [sys.executable, "-m", "adjepa_bench", *arguments]
        return run_command(tmp_path, *command, PYTHONPATH=str(target))

    assert "theirs" in run_program("list")
    flags = ["--budget", "smoke", "--no-controls", "--threads", "1", "--json"]
    (result,) = json.loads(
        run_program("run", "--model", "theirs", "--task", "Synthetic-Linear-dw2-v0", *flags)
    )
    assert (result["model"], result["latent_size"]) == ("theirs", 8)
