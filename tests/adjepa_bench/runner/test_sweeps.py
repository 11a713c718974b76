"""Sweeps under real faults: signals, a full disk, damaged files and races."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil
import pytest

from adjepa_bench import read_results
from adjepa_bench.cli import main
from adjepa_bench.runner import cluster
from tests.examples.logs import read_tensorboard

SMOKE = [
    "--task",
    "Synthetic-Linear-dw2-v0",
    "--budget",
    "smoke",
    "--no-controls",
    "--threads",
    "1",
]
# A shell's background job ignores SIGINT, and so do its children.
RESTORE_SIGINT = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
IDLE_POLICY = """
from pathlib import Path
from adjepa_bench import Policy

Path(__file__).unlink(missing_ok=True)

class Idle(Policy):
    def choose_actions(self, state):
        return 0 * state.uniform_actions
"""


def make_arguments(model, *arguments):
    return ["run", "--model", model, *SMOKE, "--seed", "0", "1", *map(str, arguments)]


def run_in_process(directory, model, *arguments):
    """For a run without a fault, since a new process takes seconds to import torch."""
    directory.mkdir(exist_ok=True)
    with contextlib.chdir(directory):
        main(make_arguments(model, "--jobs", 1, *arguments))


def start_sweep(directory, model, *arguments, prelude=""):
    directory.mkdir(exist_ok=True)
    code = f"{RESTORE_SIGINT}\n{prelude}\nfrom adjepa_bench.cli import main; main()"
    command = [sys.executable, "-c", code, *make_arguments(model, *arguments)]
    return subprocess.Popen(
        command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def wait_for_exit(process, status=0):
    errors = process.communicate(timeout=200)[1]
    assert process.returncode == status and "Traceback" not in errors, errors
    return errors


def read_scores(directory):
    return {result.seed: result.scores for result in read_results(directory / "runs")}


def read_steps(directory):
    return [int(line) for line in (directory / "steps").read_text().split()]


def read_logged_steps(directory):
    logs = map(read_tensorboard, directory.glob("runs/logs/tensorboard/*/*/*"))
    return sorted([step for step, _ in scalars["train/separation"]] for scalars in logs)


def assert_no_partial_file(directory):
    assert not list(directory.rglob("*.partial"))
    for path in directory.rglob("*.json"):
        json.loads(path.read_text())


def wait_until(condition, timeout):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def model(examples):
    return f"{examples}/faults.py:SendsSignal"


@pytest.fixture(scope="module")
def expected(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("undisturbed")
    run_in_process(directory, model)
    assert len(read_scores(directory)) == 2
    return read_scores(directory)


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_interrupted_sweep_keeps_finished_cells_and_resumes_from_its_checkpoint(
    tmp_path, model, expected, name, status
):
    run_in_process(tmp_path, model, "--shard", "0/2")
    (tmp_path / "fault").write_text(f"{name} self")
    wait_for_exit(start_sweep(tmp_path, model, "--jobs", 1), status)
    assert read_scores(tmp_path) == {0: expected[0]}
    assert_no_partial_file(tmp_path)
    run_in_process(tmp_path, model)
    assert read_scores(tmp_path) == expected
    assert read_steps(tmp_path) == [*range(20), *range(13), *range(10, 20)]


def test_dead_worker_fails_only_its_own_cell(tmp_path, model, expected):
    (tmp_path / "fault").write_text("SIGKILL self")
    process = start_sweep(tmp_path, model, "--jobs", 2, "--log", "tensorboard")
    assert "worker process died" in wait_for_exit(process, 1)
    assert len(read_scores(tmp_path)) == 1
    assert read_logged_steps(tmp_path) == [[5, 10], [5, 10, 15, 20]]
    run_in_process(tmp_path, model)
    assert read_scores(tmp_path) == expected


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -9), ("SIGINT", 130)])
def test_workers_exit_with_their_parent(tmp_path, model, name, status):
    (tmp_path / "fault").write_text(f"{name} parent")
    process = start_sweep(tmp_path, model, "--jobs", 2)
    process.communicate(timeout=200)  # returns only when every worker has closed the pipes
    assert process.returncode == status
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        wait_until(partial(has_exited, pid), timeout=5)


@pytest.mark.parametrize("stage", ["cache", "checkpoint"])
def test_full_disk_leaves_no_partial_file(tmp_path, monkeypatch, model, expected, stage):
    if stage == "cache":
        monkeypatch.setenv("ADJEPA_BENCH_CACHE", str(tmp_path / "cache"))
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))"
    assert "File too large" in wait_for_exit(
        start_sweep(tmp_path, model, "--jobs", 1, prelude=limit), 1
    )
    assert not read_scores(tmp_path) and not list(tmp_path.rglob("*.npy"))
    assert_no_partial_file(tmp_path)
    run_in_process(tmp_path, model)
    assert read_scores(tmp_path) == expected


def test_damaged_cache_entries_and_checkpoints_are_rebuilt(tmp_path, monkeypatch, model, expected):
    monkeypatch.setenv("ADJEPA_BENCH_CACHE", str(cache := tmp_path / "cache"))
    run_in_process(tmp_path / "first", model)
    (tmp_path / "fault").write_text("SIGKILL self")
    wait_for_exit(start_sweep(tmp_path, model, "--jobs", 1), -9)
    damages = [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:-2] + b"\x7f\x01"),
        Path.unlink,
        lambda path: path.with_name("manifest.json").write_text("{"),
    ]
    for index, entry in enumerate(
        sorted(path for path in (cache / "arrays").iterdir() if path.is_dir())
    ):
        damages[index % 4](max(entry.glob("*.npy"), key=lambda path: path.stat().st_size))
    damages[0](next(tmp_path.glob("runs/.work/*.checkpoint")))
    wait_for_exit(start_sweep(tmp_path, model, "--jobs", 1))
    assert read_scores(tmp_path) == expected


def test_concurrent_runs_share_a_cache_and_a_directory_and_run_each_cell_once(
    tmp_path, monkeypatch, model, expected
):
    monkeypatch.setenv("ADJEPA_BENCH_CACHE", str(tmp_path / "cache"))
    processes = [
        start_sweep(directory, model, "--jobs", 1)
        for directory in (tmp_path, tmp_path, tmp_path / "other")
    ]
    for process in processes:
        wait_for_exit(process)
    assert read_scores(tmp_path) == read_scores(tmp_path / "other") == expected
    assert sorted(read_steps(tmp_path)) == sorted([*range(20)] * 2)


def test_shards_divide_the_cells_and_give_the_same_scores(tmp_path, model, expected):
    for index in range(2):
        run_in_process(tmp_path / str(index), model, "--shard", f"{index}/2")
        assert read_scores(tmp_path / str(index)) == {index: expected[index]}


@pytest.fixture
def start_dask(tmp_path):
    """Start a scheduler or a worker on loopback, with a working directory and cache of its own."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes = []

    def start(name, *options):
        role = ["worker", start.address, "--nthreads", "1", *options]
        role = ["scheduler", "--port", str(port)] if name == "scheduler" else role
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        (directory := tmp_path / name).mkdir()
        env = os.environ | {"ADJEPA_BENCH_CACHE": str(directory / "cache")}
        command = [sys.executable, "-m", "dask", *role, *loopback]
        processes.append(psutil.Popen(command, cwd=directory, env=env, stderr=subprocess.DEVNULL))
        return processes[-1]

    start.address = f"tcp://127.0.0.1:{port}"
    yield start
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [process, *process.children(recursive=True)]:
                member.kill()
        process.wait()


def wait_for_workers(address, count):
    from distributed import Client

    with Client(address, timeout=60) as client:
        if count:
            client.wait_for_workers(count, timeout=60)


def test_dask_runs_deleted_files_retries_once_and_gives_the_same_scores(
    tmp_path, examples, expected, start_dask, capsys
):
    start_dask("scheduler")
    start_dask("worker", "--memory-limit", "0")  # Its nanny restarts it after each signal.
    wait_for_workers(start_dask.address, 1)
    shutil.copytree(examples, tmp_path / "code")
    with (tmp_path / "code" / "faults.py").open("a") as file:
        file.write("import shutil; shutil.rmtree(Path(__file__).parent, ignore_errors=True)")
    fault = tmp_path / "worker" / "fault"

    def run_on_dask(*arguments):
        shutil.copytree(tmp_path / "code", tmp_path / "copy")
        model = "copy/faults.py:SendsSignal"
        run_in_process(tmp_path, model, "--scheduler", start_dask.address, *arguments)

    fault.write_text("SIGKILL self always")
    with pytest.raises(SystemExit):
        run_on_dask("--shard", "0/2", "--log", "tensorboard")
    assert "its worker died 2 times" in capsys.readouterr().err
    assert read_logged_steps(tmp_path) in ([[5]], [[5, 10]])  # The last may die with its worker.
    fault.unlink()
    run_on_dask()
    assert read_scores(tmp_path) == expected
    assert len(list(tmp_path.glob("runs/*/*/*/weights.safetensors"))) == 2
    assert not (tmp_path / "steps").exists()
    attempts = [*range(13), *range(10, 13), *range(10, 20), *range(20)]
    assert sorted(read_steps(tmp_path / "worker")) == sorted(attempts)

    # The worker gets this policy's code with the cell, and then the weights for the other task.
    (tmp_path / "idle.py").write_text(IDLE_POLICY)
    flags = "--policy idle.py:Idle --eval-task Synthetic-Linear-dw4-v0 --shard 0/2 --out other"
    run_on_dask(*flags.split())
    own, shifted = read_results(tmp_path / "other")
    assert own.task_options["policy"] == "idle.py:Idle" and own.scores != expected[0]
    assert (shifted.eval_task, shifted.weights_sha256) == (flags.split()[3], own.weights_sha256)


def test_dask_stalls_and_a_dead_scheduler_are_reported(tmp_path, start_dask, monkeypatch, capfd):
    monkeypatch.setattr(cluster, "_POLL_INTERVAL_SECONDS", 0.1)
    scheduler, errors = start_dask("scheduler"), []
    wait_for_workers(start_dask.address, 0)

    def is_printed(text):
        errors.append(capfd.readouterr().err)
        return text in "".join(errors)

    def run_on_dask():
        with pytest.raises(SystemExit):
            run_in_process(tmp_path, "action-only", "--scheduler", start_dask.address)

    with monkeypatch.context() as patch:
        patch.setattr(cluster, "STALL_TIMEOUT_SECONDS", 0.5)
        run_on_dask()
    assert is_printed("seed 1: no progress for 0.5 s") and is_printed("has no worker")

    start_dask("worker", "--no-nanny", "--memory-limit", "10MB")
    with ThreadPoolExecutor() as executor:
        wait_until(partial(is_worker_paused, start_dask.address), timeout=60)
        sweep = executor.submit(run_on_dask)
        try:
            wait_until(partial(is_printed, "--memory-limit 0"), timeout=30)
        finally:
            scheduler.kill()
        sweep.result(timeout=30)
    assert is_printed("seed 1: lost the connection") and not is_printed("Traceback")


def is_worker_paused(address):
    from distributed import Client

    with Client(address) as client:
        return any(w["status"] == "paused" for w in client.scheduler_info()["workers"].values())
