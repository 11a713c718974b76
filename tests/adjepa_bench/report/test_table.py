"""The terminal table, on copies of a committed result with chosen fields."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adjepa_bench.report.table import print_results
from adjepa_bench.utils.text import escape_control_characters

BIDI_CLASSES = {"LRE", "RLE", "PDF", "LRO", "RLO", "LRI", "RLI", "FSI", "PDI"}


def has_control_character(text):
    return any(
        unicodedata.category(c) in ("Cc", "Cs") or unicodedata.bidirectional(c) in BIDI_CLASSES
        for c in text
    )


@pytest.fixture
def get_lines(capsys):
    def get(results, **options):
        print_results(results, **options)
        return [" ".join(line.split()) for line in capsys.readouterr().out.split("\n")]

    return get


def test_default_table_has_headline_scores_and_all_scores_adds_the_rest(make_result, get_lines):
    result = make_result(factor_scores={"row": {"sight": 0.25, "effect": None}})
    names = [line.split()[0] for line in get_lines([result])[3:-5]]
    assert names == "overall effect sight control mpc recover reject separation".split()  # noqa: SIM905
    lines = get_lines([result], all_scores=True)
    assert {line.split()[0] for line in lines if line} >= set(result.scores)
    assert "sight[row] 0.25" in lines


def test_huge_score_is_printed_in_scientific_notation(make_result, get_lines):
    result = make_result(scores={"sight": -5.2e59})
    assert "sight -5e+59" in get_lines([result])


def test_seeds_of_one_model_are_averaged(make_result, get_lines):
    lines = get_lines([make_result(0.2), make_result(0.4, seed=1)])
    assert lines[0].endswith("quick budget, mean of 2 seeds")
    assert lines[1] == "score centered" and "overall 0.30" in lines


@pytest.mark.parametrize(
    ("changes", "label"),
    [
        ({"model_source": "abcdef0123"}, "[code abcdef] [1 of 2]"),
        ({"precision": "bfloat16"}, "[bfloat16] [1 of 2]"),
        ({"protocol_version": 1}, "protocol 1"),
        ({"task_version": 2}, "task version 2"),
        ({"budget": "paper"}, "paper budget"),
        ({"task_options": {"n_distractors": 3}}, "(n_distractors=3)"),
        ({"task_options": {"policy": "expert"}}, "(policy=expert)"),
        ({"task_options": {"dataset_sha256": "ab" * 32}}, "(dataset_sha256=ababab)"),
        ({"budget": "quick-500"}, "quick-500 budget"),
        ({"eval_task": "FourRooms-Noise-n30-v0"}, "scored on FourRooms-Noise-n30-v0"),
    ],
)
def test_results_with_different_identities_are_not_averaged(make_result, get_lines, changes, label):
    lines = get_lines([make_result(0.2), make_result(0.4, seed=1, **changes)])
    values = [value for line in lines if line.startswith("overall 0") for value in line.split()[1:]]
    assert values == ["0.20", "0.40"] and label in "\n".join(lines)


def test_one_source_with_two_behaviors_gets_two_columns(make_result, get_lines):
    def make(overall, seed, loss):
        behavior = {"structure": "a", "outputs": {"loss": loss}, "tolerance": 0.01}
        return make_result(overall, seed=seed, model_behavior=behavior)

    lines = get_lines([make(0.1, 0, 1.0), make(0.3, 1, 1.001), make(0.9, 2, 2.0)])
    assert "overall 0.20 0.90" in lines and "[behavior 2] [1 of 3]" in lines[1]


def test_a_changed_setting_is_named_even_if_all_results_share_it(make_result, get_lines):
    title = get_lines([make_result(task_options={"n_distractors": 60})])[0]
    assert title.startswith("FourRooms-Distract-n30-v0 (n_distractors=60),")


def test_each_models_verdict_follows_the_table(make_result, get_lines):
    def make(seed, last_effect, model="centered"):
        scores = {"sight": 1.0, "effect": 0.9, "effect_1": 0.95, "effect_16": last_effect}
        return make_result(seed=seed, model=model, scores=scores)

    lines = get_lines([make(0, 0.9), make(1, 0.1), make(2, 0.9), make(0, 0.9, "oracle")])
    verdicts = [
        line.partition(". ")[0] for line in lines if line.startswith(("centered", "oracle"))
    ]
    assert verdicts == ["centered, seeds 0, 2: no fault found", "centered, seed 1: drifts"]


def test_control_characters_and_markup_are_printed_as_text(make_result, get_lines):
    text = "[/red]\x1b[31m\u202e\x9b\x07"
    results = [
        make_result(model=text, task=text, factor_scores={text: {"sight": 0.1, "effect": 0.1}}),
        make_result(task=text, config_changes={"note": text}, task_options={text: text}),
    ]
    output = " ".join(get_lines(results, all_scores=True))
    assert not has_control_character(output)
    assert r"centered (note=[/red]\x1b[31m\u202e\x9b\x07)" in output


@given(st.text(st.characters(max_codepoint=0x2100) | st.sampled_from("\x1b\u202e\u2066\ud800")))
def test_escaping_leaves_no_control_character(text):
    assert not has_control_character(escape_control_characters(text))


def test_escaping_keeps_printable_text():
    text = "β-JEPA \\ 模型 עברית\nsecond line"
    assert escape_control_characters(text, keep_newlines=True) == text
