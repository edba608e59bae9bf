"""The run's report and its shared copy, read as text and in a browser."""

import html
import json
import re
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from prefloop.data.records import Vote
from prefloop.pipeline.commands.scoring import report_file
from prefloop.pipeline.commands.sharing import share_reports
from prefloop.pipeline.gvf.sampling import repeated_share
from prefloop.pipeline.reports.page import literal
from prefloop.pipeline.reports.public import public_name, public_overview
from prefloop.pipeline.reports.run import _scatter
from prefloop.pipeline.reports.run_verdict import changes, facts, outcome, trust
from prefloop.pipeline.run.config_file import load_config
from prefloop.pipeline.run.folder import RunFolder
from prefloop.pipeline.run.overview import overview_of

pytestmark = pytest.mark.slow
SYSTEM = "SECRET rules that every chat begins with. " * 5
MEASURES = """
def rare(prompts, responses):
    return [float(number == 0) for number in range(len(responses))]

def short(prompts, responses):
    return [-len(response) for response in responses]
"""


def text_of(page):
    body = re.sub(r"<(style|svg).*?</\1>", "", Path(page).read_text(), flags=re.DOTALL)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


def vote_for_letters(store, round, *_, **__):
    store.assign(round, "people")
    for number, pair in store.open_pairs(round).items():
        a, b = (sum(map(str.isalpha, reply)) for reply in (pair.response_a, pair.response_b))
        winner = "tie" if a == b else "ab"[a < b]
        store.add_vote(number, "people", Vote(pair, winner, annotator="SECRET Ann", source="person"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two rounds of chats, labelled and judged by people, so that the judge gives win rates."""
    folder = tmp_path_factory.mktemp("client folder")
    system = {"role": "system", "content": SYSTEM}
    chats = [[system, {"role": "user", "content": f"SECRET {row['prompt']}"}] for row in tiny.prompts()]
    (folder / "measures.py").write_text(MEASURES)
    settings = [
        f"run_dir={folder / 'run'}",
        f"policy.model={tiny.save(folder / 'my-model', 'llama', words=tiny.tokenizer(chat=True))}",
        f"data.prompts={tiny.write_lines(folder / 'prompts.jsonl', [{'prompt': chat} for chat in chats])}",
        f"evaluate.cumulants={{rare: '{folder}/measures.py:rare'}}",
        *("policy.max_new_tokens=6", "data.holdout=0.2", "labelling.labeller=people", "labelling.rounds=2"),
        *(
            "labelling.pairs=30",
            "labelling.rule=random",
            "ppo.steps=4",
            "ppo.batch_size=32",
            "ppo.learning_rate=0.01",
            "ppo.checkpoints=1",
        ),
        *("ppo.max_gain_spread=1e-9", "evaluate.samples=24", "evaluate.budget=24"),
    ]
    with pytest.MonkeyPatch.context() as patch:
        for module in ("stages.label", "gvf.judge"):
            patch.setattr(f"prefloop.pipeline.{module}.collect", vote_for_letters)
        tiny.stage("run", *settings)
    return RunFolder(folder / "run")


@pytest.fixture
def overview(run):
    return overview_of(run, load_config(str(run.config)))


def test_a_newcomer_is_told_the_model_the_labels_the_early_stop_and_whether_to_trust_the_reward(run):
    text, found = text_of(run.report), run.read_evaluation()
    assert re.search(r"Starting model \S.*my-model", text)
    assert "60 comparisons of two replies (all by people)" in text
    assert "Round 2 stopped at a limit, because" in text and "So did round 1" in text
    assert re.search(r"Can the reward be trusted\? .*(Yes, this far|No|Not known): ", text)
    assert all(words in text for words in ("Length, in tokens", "before the length limit", "Repetition"))
    assert "nats from the start. That is the KL divergence" in text

    assert found["judge_gives"] == "win rate"
    for labels, candidate in zip((0, 30, 60), found["candidates"], strict=True):
        assert f"{candidate['name']} {labels} {candidate['values']['judge']['estimate']:.0%}" in text


def test_an_earlier_checkpoint_is_not_credited_with_the_later_steps_and_labels(overview):
    steps = [{"round": round, "step": step} for round in (1, 2) for step in (1, 2, 3)]
    cases = {"round 1 step 2": ("2", "30"), "round 2 step 1": ("4", ""), "round 2 step 3": ("", "")}
    for name, wanted in (cases | {"start": ("", "")}).items():
        told = facts(replace(overview, steps=steps, evaluation=overview.evaluation | {"recommended": name}))
        assert (
            tuple(told[key].partition("model had the first ")[2] for key in ("Training", "Labels")) == wanted
        )


def test_a_language_model_that_labels_or_judges_is_named_without_its_path(overview):
    found = overview.evaluation | {"judge": "llm"}
    told = facts(public_overview(replace(overview, labeller="llm", llm="/srv/judge-8b", evaluation=found)))
    assert all(told[key].count("the language model judge-8b") == 1 for key in ("Labels", "Judged by"))


def test_a_name_in_a_card_is_not_markup():
    name = "__init__ _a_ my_judge.py ~~b~~ &amp; *c* `d` [e](f) <i> \\"
    assert MarkdownIt().enable("strikethrough").renderInline(literal(name)) == html.escape(name)


def test_a_share_near_zero_has_its_interval_in_range(run):
    rare = [candidate["values"]["rare"] for candidate in run.read_evaluation()["candidates"]]
    assert all(0 <= each["low"] <= each["estimate"] <= each["high"] <= 1 for each in rare)
    assert min(each["low"] for each in rare) == 0


def test_repetition_is_the_share_of_words_in_a_run_that_came_before():
    assert repeated_share("one two three four and one two three four end") == pytest.approx(0.4)
    assert repeated_share("the cat and the dog") == repeated_share("") == 0


@pytest.mark.parametrize(
    ("reward", "judge", "is_same", "answer"),
    [
        (1, 1, False, "Yes"),
        (1, -1, False, "No:"),
        (1, 0, False, "Not known: the reward and"),
        (1, None, False, "Not known: no judge"),
        (1, 1, True, "Not known: the judge is the reward"),
    ],
)
def test_trust_follows_the_judge(overview, reward, judge, is_same, answer):
    pair = {"candidate": overview.contender["name"], "against": "start", "low": -2, "high": 2}
    signs = {"reward": reward} | ({} if judge is None else {"judge": judge})
    rows = [
        pair | {"cumulant": name, "estimate": sign, "separated": sign != 0} for name, sign in signs.items()
    ]
    found = overview.evaluation | {"differences": rows, "notes": [], "against_start": None}
    assert trust(
        replace(overview, evaluation=found, reward=None, judge_is_reward=is_same)
    ).headline.startswith(answer)


def test_the_pooled_evidence_is_the_one_figure_at_the_top(overview):
    name, rate = overview.contender["name"], {"estimate": 0.25, "low": 0.11, "high": 0.39}
    paid = {"cumulant": "reward", "candidate": name, "against": "start", "estimate": 1, "separated": True}
    pooled = {"candidate": name, "win_rate": rate, "score_gain": None}
    run = replace(overview, evaluation=overview.evaluation | {"against_start": pooled, "differences": [paid]})
    assert "a win rate of 25% (95% interval 11% to 39%)" in outcome(run).reasons[0]
    assert trust(run).headline.startswith("No: the reward went on rising")


def test_the_judge_is_plotted_against_the_reward_by_its_labels_alone(overview):
    axes, candidates = Figure().add_subplot(), overview.evaluation["candidates"]
    _scatter(overview.evaluation, "reward", "judge", {"reward": "", "judge": ""}, axes)
    heights = [label.xy[1] for label in axes.texts]
    assert heights == [each["judge_by_labels"] for each in candidates]
    assert heights != [each["values"]["judge"]["estimate"] for each in candidates]


def test_only_a_verified_winner_is_called_better_and_only_a_clear_change_is_named(overview):
    name = overview.contender["name"]
    for verified, words in ((True, "clearly better than"), (False, "(unverified)")):
        found = overview.evaluation | {"recommended": name, "verified": verified}
        assert words in outcome(replace(overview, evaluation=found)).headline
    overview.evaluation["candidates"][0]["values"]["length"] = {"estimate": 5, "low": 4, "high": 6}
    for low, words in ((0, "shorter"), (3, "no clear change"), (7, "longer")):
        overview.contender["values"]["length"] = {"estimate": low + 1, "low": low, "high": low + 2}
        assert changes(overview)[0]["words"] == words


def test_a_shared_copy_has_every_figure_no_path_and_says_what_was_removed(run, tmp_path):
    pages = share_reports(run.path, tmp_path)
    for file in tmp_path.rglob("*.*"):
        assert not re.search("SECRET|client|pytest-|/tmp", file.read_text()), file
    assert all("Prompts, replies, system prompts" in text_of(page) for page in pages)
    whole, shared = (text_of(page) for page in (run.report, tmp_path / "report.html"))
    assert whole.partition("All candidates")[2] == shared.partition("All candidates")[2]
    assert "Win rate against the start" in shared and "Starting model my-model" in shared
    ours, theirs = run.read_evaluation(), json.loads((tmp_path / "evaluation.json").read_text())
    assert [each["values"] for each in ours["candidates"]] == [
        each["values"] for each in theirs["candidates"]
    ]


def test_a_shared_comparison_names_no_path(run, tmp_path):
    folder = run.path.parent
    report_file([str(run.path), f"{folder}/measures.py:short"], str(run.labels), {}, tmp_path / "whole")
    [page] = share_reports(tmp_path / "whole", tmp_path / "shared")
    assert "measures.py:short" in text_of(page)
    assert not any(re.search("SECRET|client|/tmp", file.read_text()) for file in page.parent.iterdir())


def test_paths_lose_their_folders_and_hub_names_stay(overview, tmp_path):
    (tmp_path / "acme/model").mkdir(parents=True)
    with chdir(tmp_path):
        names = ["org/model-7b#good", "acme/model", "~/a b/j.py:f", "data/votes.csv", "C:\\me\\v.xlsx:Sheet1"]
        assert list(map(public_name, names)) == [names[0], "model", "j.py:f", "votes.csv", "v.xlsx:Sheet1"]
    alike = public_overview(replace(overview, rewards=["/a/policy", "/b/policy"]))
    assert alike.rewards == ["policy", "policy (2)"]


def test_both_pages_are_legible_on_a_phone(run):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        for file in (run.report, run.reward_model / "report.html"):
            page.goto(file.as_uri())
            entries = page.locator(".exchange > summary").all_inner_texts()
            assert len(set(entries)) > 1 and not any("rules that" in entry for entry in entries)
            first = page.locator(".exchange").first
            assert first.locator(".turn > :is(b, summary)").all_inner_texts()[:2] == ["system", "user"]
            assert not first.get_by_text("rules that").is_visible()
            page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
            edges = page.evaluate(
                "[...document.querySelectorAll('td, p, svg')].map(each => each.getBoundingClientRect().right)"
            )
            assert max(edges) <= 390
        browser.close()
