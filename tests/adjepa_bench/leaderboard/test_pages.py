"""The files that `leaderboard` generates."""

import json
import os
import re
import shutil
import subprocess
from html import unescape
from html.parser import HTMLParser
from pathlib import Path
from statistics import fmean

import pytest
from markdown_it import MarkdownIt

import adjepa_bench
from adjepa_bench.leaderboard.standings import BENCHMARK_SUITES
from adjepa_bench.report.overview import find_clean_task
from adjepa_bench.tasks.registry import SUITES

GENERATED_FILES = ("README.md", "index.html", "leaderboard.csv", "leaderboard.tex")
CHROMIUM_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


def read_page(name):
    return Path("leaderboards", name).read_text("utf-8")


def test_stale_pages_fail_the_check(cli, submit_results):
    submit_results("a", [0.5])
    assert cli("leaderboard").status == cli("leaderboard", "--check").status == 0
    submit_results("b", [0.5])
    completed = cli("leaderboard", "--check")
    assert completed.status == 1 and "stale" in completed.err


@pytest.mark.parametrize("name", [*GENERATED_FILES, "protocol-1/README.md"])
def test_users_file_is_never_replaced(cli, released_entry, name):
    path = Path("leaderboards", name)
    path.parent.mkdir(exist_ok=True)
    path.write_text("# Leaderboards\n\nMy own notes.\n")

    def read_files():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    files_before, completed = read_files(), cli("leaderboard")
    assert completed.status == 2 and str(path) in completed.err
    assert read_files() == files_before


def test_released_pages_are_replaced_and_archive_follows_results(
    cli, released_entry, submit_results
):
    assert cli("leaderboard").status == cli("leaderboard").status == 0
    for name in ("README.md", "index.html"):
        assert "no protocol 2 results" in read_page(name)
        assert f"protocol-1/{name}" in read_page(name) and "Modèle" not in read_page(name)
    shutil.rmtree(released_entry)
    submit_results("a", [0.5])
    Path("leaderboards/protocol-1/index.html").write_text("mine")
    assert cli("leaderboard").status == 0
    assert [path.name for path in Path("leaderboards/protocol-1").iterdir()] == ["index.html"]


def test_executed_scores_follow_the_reference_controls_unranked(cli, submit_results, edit_result):
    for model, overall, executed in (("b", 0.9, 0.95), ("a", 0.1, 0.2), ("stale-frame", 0.0, 0.5)):
        submit_results(model, [overall])
        (path,) = Path("leaderboards/entries", model).glob("*result.json")
        edit_result(path, scores={"sight_executed": 0.75, "effect_executed": executed})
    assert cli("leaderboard").status == 0
    rows = re.findall(r"^\| (\S+) \| 0.75 / (\S+) \|$", read_page("README.md"), re.MULTILINE)
    assert rows == [("stale-frame", "0.50"), ("a", "0.20"), ("b", "0.95")]


def test_card_fields_are_escaped_and_cannot_traverse_paths(submit_results, read_board_rows):
    name = r"=1+1 ../../x <img src=x> | *a* [b](c) \input{d} 5% $e_f$ &lt;"
    link = 'https://example.org/"><img/src=x>)[z](y'
    card = {"name": name, "authors": [name], "link": link, "weights": name}
    submit_results("a", [0.5] * 3, card=card)
    (row,) = read_board_rows()
    assert row["model"] == row["authors"] == "'" + name
    (card_path,) = Path().rglob("card.json")
    assert card_path.parent.parent == Path("leaderboards/entries")
    markdown_html = MarkdownIt().enable("table").render(read_page("README.md"))
    for page in map(ParsedPage, (read_page("index.html"), markdown_html)):
        assert page.texts.count(name) >= 5 and "em" not in {tag for tag, _ in page.tags}
        assert "x" not in {attributes.get("src") for _, attributes in page.tags}
        assert not {"c", "y"} & {attributes.get("href") for _, attributes in page.tags}
    latex = r"{[}b{]}(c) \textbackslash{}input\{d\} 5\% \$e\_f\$ \&lt;"
    assert latex in read_page("leaderboard.tex")


def test_training_hardware_is_shown_as_text(submit_results, edit_result, read_board_rows):
    for model in ("a", "b"):
        submit_results(model, [0.5] * 3)
    paths = sorted(Path("leaderboards/entries/a").glob("*result.json"))
    for path, device in zip(paths, ("cpu", "=GPU <b>|", "cpu"), strict=True):
        edit_result(path, hardware={"device": device, "precision": "bfloat16"})
    for path in Path("leaderboards/entries/b").glob("*result.json"):
        edit_result(path, training={"batches": 0})
    expected = "=GPU <b>|, bfloat16; cpu, bfloat16"
    descriptions = {row["model"]: row["trained_on"] for row in read_board_rows()}
    assert descriptions == {"a": "'" + expected, "b": ""}
    markdown_html = MarkdownIt().enable("table").render(read_page("README.md"))
    for page in map(ParsedPage, (read_page("index.html"), markdown_html)):
        assert expected in page.texts


def test_control_characters_reach_no_page(cli, submit_results):
    card = {"name": "a\u200f", "authors": ["b\u200f"]}
    submit_results("a", [0.5], card=card, config_changes={"note\x9b": "\x1b[31m\u202e"})
    assert cli("leaderboard").status == 0
    for name in GENERATED_FILES:
        assert "u202e" in read_page(name) and not set("\x1b\x9b\u202e\u200f") & set(read_page(name))


def run_script(html, script, directory):
    """Open `html` in Chromium, and return the JSON value of the function body `script`."""
    page = directory / "scripted.html"
    script = f"<script>document.title = JSON.stringify((() => {{{script}}})())</script>"
    page.write_text(html.replace("</body>", script + "</body>"), "utf-8")
    command = ["chromium", *CHROMIUM_FLAGS, f"--user-data-dir={directory / 'browser'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    command += ["--window-size=1400,900", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    return json.loads(unescape(re.search("<title>(.*?)</title>", dom)[1]))


def test_html_page_is_self_contained_and_sorts_on_click(cli, submit_results, tmp_path):
    for model, overall in (("b", 0.9), ("c", 0.5), ("a", 0.1)):
        submit_results(model, [overall] * 3)
    assert cli("leaderboard").status == 0
    html = read_page("index.html")
    tags = ParsedPage(html).tags
    sources = [attributes["src"] for _, attributes in tags if "src" in attributes]
    assert all(source.startswith("data:image/png;") for source in sources)
    assert len(sources) == sum(len(SUITES[suite]) for suite in BENCHMARK_SUITES)
    assert "link" not in {tag for tag, _ in tags}
    script = """
    const table = document.querySelector("table.board");
    return [1, 2, 2].map(column => {
      table.querySelectorAll("th button")[column].click();
      return [...table.tBodies[0].rows].map(row => row.cells[1].textContent.trim()).join("");
    });"""
    assert run_script(html, script, tmp_path) == ["abc", "bca", "acb"]


@pytest.mark.parametrize("page", ["index.html", "protocol-1/index.html"])
def test_full_board_has_no_clipped_table_and_no_overlapping_labels(repository, tmp_path, page):
    script = """
    const overlaps = [];
    let labelCount = 0;
    for (const plot of document.querySelectorAll("svg")) {
      const boxes = [...plot.querySelectorAll("text")].map(t => [t, t.getBoundingClientRect()]);
      labelCount += boxes.length;
      boxes.forEach(([text, a], index) => {
        for (const [other, b] of boxes.slice(0, index)) {
          const width = Math.min(a.right, b.right) - Math.max(a.left, b.left);
          const height = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
          if (width > 1 && height > 3) overlaps.push([text.textContent, other.textContent]);
        }
      });
    }
    const clipped = [...document.querySelectorAll("html, .scroll")]
      .filter(element => element.scrollWidth > element.clientWidth);
    return [labelCount, overlaps, clipped.map(element => element.textContent.slice(0, 80))];"""
    html = (repository / "leaderboards" / page).read_text("utf-8")
    label_count, overlaps, clipped = run_script(html, script, tmp_path)
    assert label_count > 300 and overlaps == [] and clipped == []


def test_heat_map_and_retention_follow_from_the_results(repository):
    (entry,) = repository.glob("leaderboards/entries/multistep-inverse*")
    results = adjepa_bench.read_results(entry)
    overall = {(r.task, r.seed): r.scores["overall"] for r in results if r.protocol_version == 1}
    page = (repository / "leaderboards/protocol-1/README.md").read_text("utf-8")
    tables = [text.splitlines() for text in page.split("\n\n") if text.startswith("| Model |")]
    scores, retention = (
        dict(zip(lines[0].strip("| ").split(" | "), line.strip("| ").split(" | "), strict=True))
        for lines in tables[:2]
        for line in lines
        if line.startswith("| multistep-inverse")
    )

    def get_mean(task, seeds):
        return fmean(overall[f"{task}-v0", seed] for seed in seeds)

    assert scores["Freeway-RAM-fs4"] == f"{get_mean('Freeway-RAM-fs4', range(3)):.2f}"
    clean, distracted = "FourRooms-Distract-n0", "FourRooms-Correlated-n30"
    seeds = [seed for task, seed in overall if task == f"{clean}-v0"]
    expected = get_mean(distracted, seeds) / get_mean(clean, seeds)
    assert retention[distracted] == f"{expected:.2f}" + "\\*" * (len(seeds) < 3)
    assert not {clean, "Freeway-RAM-fs4", "DMC-CheetahRun-Occluded"} & retention.keys()


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("FourRooms-Noise-n30-v0", "FourRooms-Distract-n0-v0"),
        ("FourRooms-Distract-n0-v0", None),
        ("DMC-ReacherEasy-Video-v0", "DMC-ReacherEasy-Clean-v0"),
        ("DMC-CheetahRun-Camera-v0", "DMC-CheetahRun-Clean-v0"),
        ("DMC-CheetahRun-Clean-v0", None),
        ("Synthetic-Linear-dw2-v0", None),
    ],
)
def test_clean_task_has_the_same_agent_and_no_distractor(task, expected):
    assert find_clean_task(task) == expected
