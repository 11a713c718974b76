"""The `compare` and `submit` commands, on result files with chosen scores."""

import shutil
import tomllib
from pathlib import Path

import pytest
from scipy import stats

import adjepa_bench
from adjepa_bench.leaderboard.entries import Card, read_card, read_entries
from adjepa_bench.models.registry import find_model


def test_compare_reports_students_paired_interval(cli, write_results):
    a, b, c = [0.5, 0.7, 0.9], [0.41, 0.6, 0.79], [0.6, 0.5, 0.85]
    for model, values in {"a": a, "b": b, "c": c, "d": a[:1]}.items():
        write_results(model, values)
    (difference,) = cli("compare", "a", "runs/b", "--score", "overall", "--json").json()
    assert difference["interval"] == pytest.approx(stats.ttest_rel(a, b).confidence_interval())
    assert (difference["difference"], difference["verdict"]) == (pytest.approx(0.1), "A is better")
    verdicts = [adjepa_bench.compare(*pair)[0].verdict for pair in ("ba", "ac", "ad")]
    assert verdicts == ["B is better", "within noise", "one seed cannot tell"]
    assert "show no difference" in cli("compare", "a", "c").out
    write_results("e", a, data_fingerprint="other")
    causes = {"e": "nothing can be paired", "runs": "one model", "bb": "Did you mean 'b'"}
    for other, cause in causes.items():
        completed = cli("compare", "a", other)
        assert completed.status == 2 and cause in completed.err


def test_submit_needs_replace_and_one_model_version(cli, submit_results, write_results):
    submit_results("a", [0.5])
    completed = cli("submit", write_results("a", [0.6]))
    assert completed.status == 2 and "--replace" in completed.err
    assert cli("submit", "runs/a", "--replace").status == 0
    write_results("a", [0.6, 0.6], model_source="edited")
    completed = cli("submit", "runs/a/1")
    assert completed.status == 2 and "different versions" in completed.err
    assert [r.scores["overall"] for r in adjepa_bench.read_results("leaderboards")] == [0.6]


def test_card_is_independent_of_line_endings_and_unicode_form(cli, write_card, write_results):
    text, stored_cards = write_card(), set()
    decomposed = text.replace("è", "e\u0300").replace('["Équipe A"]', '" Équipe  A"')
    contents = [text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig"), decomposed.encode()]
    for index, content in enumerate(contents):
        Path("card.toml").write_bytes(content)
        assert cli("submit", write_results("a", [0.5]), "--leaderboards", index).status == 0
        (path,) = Path(str(index)).rglob("card.json")
        stored_cards.add((path.parent.name, path.read_bytes()))
    assert len(stored_cards) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"link": "javascript:alert(1)"}, "link"),
        ({"name": " "}, "name"),
        ({"name": "a\x1b[31m"}, "control characters"),
        ({"authors": ["\u202eA"]}, "control characters"),
        ({"name": "oracle"}, "must both name a control"),
        ({"uses_reward": "no"}, "uses_reward"),
        ({"autors": "x"}, "autors"),
        ('name = "Modèle"'.encode("cp1252"), "Save it as UTF-8"),
        (b"name: x", "not valid TOML"),
    ],
)
def test_invalid_card_is_refused(cli, write_card, write_results, changes, cause):
    if isinstance(changes, bytes):
        Path("card.toml").write_bytes(changes)
    else:
        write_card(**changes)
    completed = cli("submit", write_results("a", [0.5]))
    assert completed.status == 2 and cause in completed.err and not Path("leaderboards").exists()


def test_card_directory_submits_each_model_under_its_card(
    cli, repository, write_results, read_board_rows
):
    entry = "leaderboards/entries/blind"  # which has protocol 1 results
    shutil.copytree(repository / entry, entry)
    for model, overall in {"blind": 0.1, "lewm": 0.7, "unlisted": 0.9}.items():
        write_results(model, [overall] * 3)
    completed = cli("submit", "runs", "--card", repository / "leaderboards/cards")
    assert completed.status == 0 and "no results of action-only, " in completed.out, completed.err
    rows = [(r["model"], r["overall"]) for r in read_board_rows() if r["budget"] == "smoke"]
    assert rows == [("lewm (re-implementation)", "0.7000"), ("blind", "0.1000")]
    assert {row["model"] for row in read_board_rows("protocol-1")} == {"blind"}

    completed = cli("submit", "runs/unlisted", "--card", repository / "leaderboards/cards")
    assert completed.status == 2 and "unlisted" in completed.err


def test_every_shipped_model_has_a_card_that_matches_its_entry(repository):
    project = tomllib.loads((repository / "pyproject.toml").read_text("utf-8"))["project"]
    cards = {path.stem: read_card(path) for path in repository.glob("leaderboards/cards/*.toml")}
    assert cards.keys() == project["entry-points"]["adjepa_bench.models"].keys()
    spec = adjepa_bench.make_spec("Synthetic-Linear-dw2-v0")
    for model, card in cards.items():
        model_class = find_model(model).load()
        # An instance can differ from its class, but an adapter takes seconds to import its library.
        is_adapter = model not in adjepa_bench.list_models(adapters=False)
        declared = model_class if is_adapter else model_class(spec)
        assert card.uses_reward == declared.uses_reward, model
    for entry in read_entries(repository / "leaderboards"):
        if card := cards.get(next(iter(entry.results.values())).model):
            assert entry.card.model_dump(include=set(Card.model_fields)) == card.model_dump()
