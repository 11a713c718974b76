from itertools import product

import pytest

import adjepa_bench

GRID, CONTINUOUS = "FourRooms-Distract-n30-v0", "Synthetic-Continuous-dw16-v0"
MODELS = [name for name in adjepa_bench.list_models(adapters=False) if name != "oracle"]
DESIGNS = [
    "gated",
    "anchored",
    "foreground",
    "tia",
    "multistep-inverse",
    "raw-dynamics",
    "supervised",
]


def list_failures(model, task=None):
    return [result for result in adjepa_bench.check(model, task) if result.problem]


# Each model gets both kinds of observation and of action. One of each design gets all four pairs.
@pytest.mark.parametrize(
    ("model", "task"),
    [
        *product(MODELS, [GRID, "DMC-ReacherEasy-Occluded-v0"]),
        *product(DESIGNS, [CONTINUOUS, "Freeway-RAM-fs4-v0"]),
    ],
)
def test_every_registered_model_passes(model, task):
    assert [result.problem for result in adjepa_bench.check(model, task)] == [None] * 9


@pytest.mark.parametrize(
    ("model", "check", "tasks"),
    [
        ("LongMemory", "builds", {GRID, CONTINUOUS}),
        ("WrongShape", "shapes", {GRID, CONTINUOUS}),
        ("DiscreteOnly", "shapes", {CONTINUOUS}),
        ("Diverges", "trains", {GRID, CONTINUOUS}),
        ("Sampling", "determinism", {GRID, CONTINUOUS}),
        ("BatchMean", "independent rows", {GRID, CONTINUOUS}),
        ("OffManifold", "latent space", {GRID, CONTINUOUS}),
        ("HasUnregisteredBuffer", "save and load", {GRID, CONTINUOUS}),
        ("FreezesPythonValue", "capture", {GRID, CONTINUOUS}),
    ],
)
def test_each_fault_fails_its_own_check(examples, model, check, tasks):
    failures = list_failures(f"{examples}/models.py:{model}")
    assert {(f.check, f.task) for f in failures} == {(check, task) for task in tasks}


def test_image_only_model_is_advised_to_pass_a_task(examples):
    model = f"{examples}/models.py:ImagesOnly"
    assert ["--task DMC-" in failure.remedy for failure in list_failures(model)] == [True] * 2
    assert list_failures(model, "DMC-ReacherEasy-Occluded-v0") == []


def test_missing_dependency_is_not_blamed_on_the_interface(examples):
    (failure,) = list_failures(f"{examples}/models.py:MissingDependency", GRID)
    assert "module_that_is_not_installed" in failure.problem
    assert failure.remedy.startswith("Install")


def test_command_exits_1_with_advice(cli, examples):
    completed = cli("check", f"{examples}/models.py:HasUnregisteredBuffer")
    assert completed.status == 1 and "register_buffer" in completed.out
