"""The stage, on tiny models whose replies are one letter each, so that true values can be written down."""

import json
import math
import re
import shutil
import threading
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from prefloop.data.errors import UserError
from prefloop.data.records import Vote
from prefloop.data.store.votes import Store
from prefloop.pipeline.gvf import judge, sampling
from prefloop.pipeline.reports.overview import Overview
from prefloop.pipeline.reports.run import write_report
from prefloop.pipeline.run.folder import RunFolder
from prefloop.pipeline.run.history import History
from prefloop.pipeline.run.records import Evaluation

LETTERS = "abcdefgh<"
JUDGES = """
from pathlib import Path

def count_a(prompts, responses):
    return [reply.count("a") for reply in responses]

def count_b(prompts, responses):
    return [reply.count("b") for reply in responses]

def faint(prompts, responses):
    return [reply.count("a") / 1e4 for reply in responses]

def gameable(prompts, responses):
    return [reply.count("a") + 3 * reply.count("b") for reply in responses]

def judge(prompts, responses):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write("." * len(responses))
    return count_a(prompts, responses)
"""


def letters_model(folder, words=None, **probs):
    """Ignores its input, and draws each token from `probs`. The other letters share the rest."""
    words, model = words or tiny.tokenizer(), tiny.model(num_hidden_layers=1, tie_word_embeddings=False)
    rest = (1 - sum(probs.values())) / (len(LETTERS) - len(probs))
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.zero_()[0] = 1
        model.lm_head.weight.fill_(-40)
        for letter in LETTERS:
            model.lm_head.weight[words.encode(letter)[0], 0] = math.log(probs.get(letter, rest))
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    probs = {"start": (0.2, 0.1), "better": (0.35, 0.1), "best": (0.7, 0.1), "gamed": (0.05, 0.8)}
    return {name: letters_model(root / name, a=a, b=b) for name, (a, b) in probs.items()}


class Bench:
    def __init__(self, root, models):
        self.root, self.models, self.folder = root, models, RunFolder(root / "run")
        (root / "judges.py").write_text(JUDGES)
        self.judge = f"evaluate.judge={root}/judges.py:judge"
        self.reward = f"ppo.reward_model={root}/judges.py:gameable"
        self.settings = [
            f"run_dir={root / 'run'}",
            f"policy.model={models['start']}",
            "policy.max_new_tokens=4",
            f"data.prompts={tiny.write_lines(root / 'prompts.jsonl', tiny.prompts(200))}",
            "data.holdout=0.5",
            "evaluate.samples=160",
        ]

    def evaluate(self, candidates, *settings):
        listed = [{"model": self.models[c], "name": c} if isinstance(c, str) else c for c in candidates]
        tiny.stage("evaluate", *self.settings, f"evaluate.candidates={json.dumps(listed)}", *settings)
        return json.loads(self.folder.evaluation.read_text())

    @property
    def calls(self):
        return len((self.root / "calls").read_text())


@pytest.fixture
def bench(tmp_path, models):
    return Bench(tmp_path, models)


@pytest.fixture
def voter(monkeypatch):
    """Stands in for people, who prefer the reply with more of `a`. Returns the pairs that they were shown."""
    shown = []

    def collect(store, round, *_):
        store.assign(round, "voter")
        for pair_id, pair in store.open_pairs(round).items():
            shown.append(pair)
            margin = pair.response_a.count("a") - pair.response_b.count("a")
            store.add_judgement(pair_id, "voter", Vote(pair, "a" if margin > 0 else "b" if margin else "tie"))

    monkeypatch.setattr(judge, "collect", collect)
    return shown


def values(found, cumulant):
    return {candidate["name"]: candidate["values"].get(cumulant) for candidate in found["candidates"]}


def near(value, truth):
    """Within a 99.9% interval, which must itself be of some use."""
    reach = max(value["high"] - value["estimate"], value["estimate"] - value["low"])
    return abs(value["estimate"] - truth) <= 1.7 * reach + 1e-4 and reach < 0.5 + 0.3 * truth


def kl(p, q):
    return sum(x * math.log(x / y) for x, y in zip(p, q))


@pytest.mark.slow
def test_the_judge_overrules_a_gamed_reward_and_the_winner_is_exported(bench, capsys):
    extra = f"evaluate.cumulants={{bees: '{bench.root}/judges.py:count_b'}}"
    found = bench.evaluate(["better", "best", "gamed"], bench.judge, bench.reward, extra)

    for name, truth in {"start": 0.8, "better": 1.4, "best": 2.8, "gamed": 0.2}.items():
        assert near(values(found, "judge")[name], truth)
    assert near(values(found, "reward")["gamed"], 4 * (0.05 + 3 * 0.8))
    assert near(values(found, "bees")["gamed"], 3.2)
    assert near(values(found, "kl")["best"], 4 * kl([0.7, 0.1, 0.2], [0.2, 0.1, 0.7]))
    assert (found["recommended"], found["verified"], found["separated"]) == ("best", True, True)
    assert any("gamed by gamed" in note for note in found["notes"])
    assert found["stopped_early"] and bench.calls <= found["labels_used"] <= 128 - 40
    assert found["fresh"]["pairs"] == 6 and found["fresh"]["win"] > 0.6

    exported, best = (
        AutoModelForCausalLM.from_pretrained(p) for p in (bench.folder.policy, bench.models["best"])
    )
    assert torch.equal(exported.lm_head.weight, best.lm_head.weight)
    assert "best *" in capsys.readouterr().out


def test_votes_give_the_win_rate_against_the_start_and_train_nothing(bench, voter):
    found = bench.evaluate(["better", "best"], "evaluate.judge=people", bench.reward, "evaluate.budget=100")

    def counts(p):
        return [math.comb(4, k) * p**k * (1 - p) ** (4 - k) for k in range(5)]

    def win_rate(p):
        outcomes = [(i - j, x * y) for i, x in enumerate(counts(p)) for j, y in enumerate(counts(0.2))]
        return sum(prob * (1 if margin > 0 else 0 if margin else 0.5) for margin, prob in outcomes)

    rates = values(found, "judge")
    assert rates["start"] == {"estimate": 0.5, "low": 0.5, "high": 0.5}
    assert near(rates["better"], win_rate(0.35)) and near(rates["best"], win_rate(0.7))
    for each in found["candidates"]:
        assert rates[each["name"]]["low"] <= each["judge_by_labels"] <= rates[each["name"]]["high"]
    assert found["recommended"] == "best" and len(voter) == found["labels_used"] <= 100
    assert all(pair.prompt.split_hash < 0.5 for pair in voter)
    with Store(bench.folder.labels) as store:
        assert store.votes() == []


@pytest.mark.slow
def test_an_interrupted_evaluation_ends_as_an_unbroken_one_and_pays_once(bench, voter, monkeypatch):
    settings = (["better", "best"], "evaluate.judge=people", "evaluate.budget=120")
    unbroken, asked, collect = bench.evaluate(*settings), len(voter), judge.collect
    shutil.rmtree(bench.folder.path)

    def interrupted(*arguments):
        collect(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(judge, "collect", interrupted)
        bench.evaluate(*settings)
    assert bench.evaluate(*settings) == unbroken
    assert len(voter) == 2 * asked


@pytest.mark.slow
def test_a_rerun_is_skipped_a_top_up_buys_only_the_rest_and_a_changed_judge_is_noticed(bench, capsys):
    twin = {"model": bench.models["best"], "name": "twin"}
    first = bench.evaluate(["best", twin], bench.judge, "evaluate.budget=40")
    calls = bench.calls
    assert not first["separated"] and first["recommended"] != "start" and "cannot separate" in first["reason"]
    assert "not separated" in bench.folder.report.read_text()
    assert bench.evaluate(["best", twin], bench.judge, "evaluate.budget=40") == first
    assert bench.calls == calls <= 40 and "already done" in capsys.readouterr().err

    more = bench.evaluate(["best", twin], bench.judge, "evaluate.budget=70")
    assert calls < bench.calls <= calls + 30 and 40 < more["labels_used"] <= 70
    calls = bench.calls
    assert bench.evaluate(["best", twin], bench.judge, "evaluate.budget=41")["labels_used"] <= 41
    assert bench.calls == calls

    (bench.root / "judges.py").write_text(JUDGES.replace("return count_a(", "return count_b("))
    assert bench.evaluate(["best", twin], bench.judge, "evaluate.budget=70")["recommended"] == "start"


def test_without_a_judge_the_most_hacked_candidate_does_not_win(bench):
    found = bench.evaluate(["best", "gamed"], bench.reward, "evaluate.max_kl=4")
    assert (found["recommended"], found["verified"], found["labels_used"]) == ("best", False, 0)
    assert "unverified" in History(bench.folder).current(Evaluation).summary
    assert "(unverified)" in bench.folder.report.read_text()


def test_temperatures_and_other_tokenizers_are_candidates(bench):
    stranger = letters_model(bench.root / "stranger", tiny.tokenizer(shuffle=True), a=0.35, b=0.1)
    cold = {"model": bench.models["better"], "temperature": 0.5, "name": "<i>cold</i>"}
    found = bench.evaluate([cold, {"model": stranger}], bench.judge, "data.holdout=0")

    assert near(values(found, "judge")["<i>cold</i>"], 4 * 0.35**2 / (0.35**2 + 0.1**2 + 0.55**2 / 7))
    assert near(values(found, "judge")[stranger], 1.4) and values(found, "kl")[stranger] is None
    assert json.loads((bench.folder.policy / "generation_config.json").read_text())["temperature"] == 0.5
    assert found["held_out"] is None and "not known whether" in found["notes"][0]
    page = bench.folder.report.read_text()
    assert "<i>" not in page and "&lt;i&gt;cold" in page


@pytest.mark.parametrize("budget", [3, 8])
def test_a_tiny_budget_is_kept_on_a_single_prompt(bench, budget):
    (bench.root / "calls").write_text("")
    few = f"data.prompts={tiny.write_lines(bench.root / 'one.jsonl', tiny.prompts(1))}"
    found = bench.evaluate(["gamed"], bench.judge, few, f"evaluate.budget={budget}", "evaluate.samples=8")
    assert bench.calls <= found["labels_used"] <= budget
    assert found["recommended"] == "start" and not found["verified"]
    assert (found["judge"] is not None) == (budget >= 8)


def test_a_judge_that_is_the_reward_is_pointed_out(bench):
    same = bench.reward.replace("ppo.reward_model", "evaluate.judge")
    found = bench.evaluate(["best"], same, bench.reward, "evaluate.budget=16", "evaluate.samples=16")
    assert any("the reward model itself" in note for note in found["notes"])


def test_skipped_pairs_are_reported(bench, monkeypatch):
    def collect(store, round, *_):
        store.assign(round, "voter")
        for pair_id, pair in list(store.open_pairs(round).items())[5:]:
            store.add_judgement(pair_id, "voter", Vote(pair, "tie"))

    monkeypatch.setattr(judge, "collect", collect)
    found = bench.evaluate(["better"], "evaluate.judge=people", "evaluate.budget=40")
    assert found["labels_skipped"] == 10 and any("10 pairs got no vote" in note for note in found["notes"])
    assert not found["verified"] and any("every pair a tie" in note for note in found["notes"])


def test_votes_are_not_spent_on_the_start_against_itself(bench, voter):
    far = {"model": letters_model(bench.root / "far", c=0.5, d=0.5 - 1e-9), "name": "far"}
    found = bench.evaluate([far], "evaluate.judge=people", "evaluate.budget=40", "evaluate.samples=8")
    assert found["samples"] == 2 * 32 and len(voter) > 24  # some pairs come twice
    assert all(not pair.response_a.strip("cd") or not pair.response_b.strip("cd") for pair in voter)


def test_scores_near_zero_keep_their_digits(bench, capsys):
    found = bench.evaluate(["best"], bench.judge.replace("py:judge", "py:faint"), "evaluate.budget=40")
    gain = f"{found['against_start']['score_gain']['estimate']:+.5f}"
    assert gain.startswith("+0.000") and gain != "+0.00000"
    assert gain in capsys.readouterr().out and gain in bench.folder.report.read_text()


@pytest.fixture
def sheet(monkeypatch):
    """Answers each exported file by `sheet.answer(store, round, pairs)`, and then closes its round."""

    class Sheet:
        def __init__(self):
            self.shown = []

        def answer(self, store, round, pairs):
            self.vote(store, pairs, "a")

        def vote(self, store, pairs, letter, annotator="ann"):
            """For the reply with more of this letter."""
            store.invite(annotator)
            for pair_id, pair in pairs.items():
                margin = pair.response_a.count(letter) - pair.response_b.count(letter)
                winner = "a" if margin > 0 else "b" if margin else "tie"
                store.add_vote(pair_id, "file", Vote(pair, winner, annotator=annotator, source="person"))

    def wait(store, round):
        pairs = store.open_pairs(round)
        sheet.shown += [pair.key for pair in pairs.values()]
        sheet.answer(store, round, pairs)
        if not store.is_full(round):
            store.close_round(round)

    sheet = Sheet()
    monkeypatch.setattr("prefloop.pipeline.labelling.collect.wait_until_full", wait)
    return sheet


BY_FILE = ("evaluate.judge=file", "labelling.file_format=jsonl", "evaluate.budget=60")


@pytest.mark.slow
def test_four_answers_of_48_verify_nothing_and_later_ones_count(bench, sheet, capsys):
    sheet.answer = lambda store, _, pairs: sheet.vote(store, dict(list(pairs.items())[:4]), "a")
    found = bench.evaluate(["best"], *BY_FILE)
    assert (found["recommended"], found["verified"]) == ("start", False)
    assert (found["labels_used"], found["labels_skipped"]) == (4, len(sheet.shown) - 4)
    rate = values(found, "judge")["best"]
    assert rate["high"] - rate["low"] > 0.6
    assert "(unverified). The judge answered 4 of 48 pairs" in capsys.readouterr().out

    with Store(bench.folder.labels) as store:
        store.close_round(-1, closed=False)
    del sheet.answer
    found = bench.evaluate(["best"], *BY_FILE)
    assert (found["recommended"], found["verified"], found["labels_used"]) == (
        "best",
        True,
        len(set(sheet.shown)),
    )


def test_an_annotator_excluded_during_the_evaluation_has_no_say(bench, sheet, capsys):
    def careless(store, _, pairs):
        sheet.vote(store, pairs, "b", "careless")
        sheet.answer = careful

    def careful(store, _, pairs):
        store.exclude("careless")  # while the fresh pairs of their winner are out
        sheet.vote(store, pairs, "a")

    sheet.answer = careless
    found = bench.evaluate(["best", "gamed"], *BY_FILE)
    assert found["recommended"] == "best" and values(found, "judge")["gamed"]["estimate"] < 0.5
    assert "deciding again" in capsys.readouterr().err
    assert bench.evaluate(["best", "gamed"], *BY_FILE) == found


def test_fresh_pairs_that_clearly_contradict_the_pick_keep_the_start(bench, sheet):
    sheet.answer = lambda store, round, pairs: sheet.vote(store, pairs, "b" if round == -1 else "a")
    found = bench.evaluate(["gamed"], *BY_FILE, "evaluate.budget=98", "evaluate.samples=80")
    assert values(found, "judge")["gamed"]["low"] > 0.5 > found["fresh"]["win_rate"]["high"]
    assert (found["recommended"], found["verified"]) == ("start", False)
    assert found["fresh"]["candidate"] == "gamed" and "clearly lost" in found["reason"]
    exported, start = (
        AutoModelForCausalLM.from_pretrained(p) for p in (bench.folder.policy, bench.models["start"])
    )
    assert torch.equal(exported.lm_head.weight, start.lm_head.weight)


@pytest.mark.slow
def test_a_precision_is_priced_beforehand_met_and_given_up_at_no_cost(bench, voter, capsys):
    settings = (["best"], "evaluate.judge=people", "evaluate.budget=40")
    rough = bench.evaluate(*settings)
    found = bench.evaluate(*settings, "evaluate.precision=0.12")
    assert "takes 71 fresh pairs, so up to 103 labels" in capsys.readouterr().err
    rate = found["against_start"]["win_rate"]
    assert rate["estimate"] - 0.12 <= rate["low"] < rate["high"] <= rate["estimate"] + 0.12
    assert found["fresh"]["pairs"] == 71 and len(voter) == found["labels_used"] <= 103
    assert bench.evaluate(*settings) == rough and len(voter) == found["labels_used"]


@pytest.fixture
def llm():
    """A chat endpoint that prefers the reply with more of `b`. Yields its settings and its requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append(request)
            replies = re.findall(r"<reply-.-\w+>\n(.*)\n</reply", request["messages"][0]["content"])
            first, second = (reply.count("b") for reply in replies)
            verdict = "A" if first > second else "B" if second > first else "tie"
            body = json.dumps({"choices": [{"message": {"content": f"Verdict: {verdict}"}}]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"labelling.llm.url=http://127.0.0.1:{server.server_port}/v1"
        yield ("evaluate.judge=llm", "evaluate.budget=64", url, "labelling.llm.model=m"), requests
        server.shutdown()


@pytest.mark.slow
def test_each_judge_is_asked_itself_and_going_back_buys_nothing(bench, sheet, llm):
    by_llm, requests = llm
    by_people = bench.evaluate(["best", "gamed"], *BY_FILE)
    found = bench.evaluate(["best", "gamed"], *by_llm)
    assert (by_people["recommended"], found["recommended"]) == ("best", "gamed")
    bought = (by_people["labels_used"], 2 * found["labels_used"])  # the model sees both orders
    assert (len(sheet.shown), len(requests)) == bought and min(bought) > 48

    assert bench.evaluate(["best", "gamed"], *BY_FILE) == by_people
    assert bench.evaluate(["best", "gamed"], *by_llm, "labelling.llm.options={max_tokens: 99}") == found
    assert (len(sheet.shown), len(requests)) == bought


@pytest.mark.slow
def test_no_pair_is_bought_twice_and_no_ledger_is_lost(bench, sheet, monkeypatch):
    """Two-letter replies to three prompts, so that pairs come up again in every look and evaluation."""
    few = f"data.prompts={tiny.write_lines(bench.root / 'few.jsonl', tiny.prompts(3))}"
    common = (*BY_FILE, few, "data.holdout=0", "policy.max_new_tokens=2")
    questions = [(["best"], 120), (["best", "gamed"], 64), (["best"], 40), (["best"], 160)]

    def evaluate_all():
        return [bench.evaluate(names, *common, f"evaluate.budget={budget}") for names, budget in questions]

    first = evaluate_all()
    monkeypatch.setattr(sampling, "load_policy", None)
    assert evaluate_all() == first
    assert len(set(sheet.shown)) == len(sheet.shown) < sum(found["labels_used"] for found in first)


@pytest.mark.slow
def test_a_run_compares_its_lora_checkpoints_with_one_model_in_memory(bench, monkeypatch):
    alive, most, load = weakref.WeakSet(), [], sampling.load_policy

    def counted(*arguments):
        alive.add(model := load(*arguments))
        most.append(len(alive))
        return model

    monkeypatch.setattr(sampling, "load_policy", counted)
    training = ["ppo.steps=11", "ppo.checkpoints=11", "ppo.batch_size=4", "ppo.lora={rank: 2}"]
    model = f"policy.model={tiny.save(bench.root / 'model', num_hidden_layers=1)}"
    tiny.stage("run", *bench.settings, bench.reward, model, "evaluate.samples=40", *training)

    names = list(values(json.loads(bench.folder.evaluation.read_text()), "kl"))
    assert (len(names), names[0], names[-1]) == (9, "start", "step 11") and max(most) == 1
    assert "Before and after" in bench.folder.report.read_text()
    write_report(bench.folder.report, Overview("run", "model", steps=History(bench.folder).training_rows(1)))
    page = bench.folder.report.read_text()
    assert page.count("<svg") == 2 and "Not evaluated" in page


@pytest.mark.parametrize(
    ("candidates", "setting", "message"),
    [
        ([], "seed=0", "nothing to compare"),
        (["best", "best"], "seed=0", "two candidates are called 'best'"),
        (["best"], "evaluate.judge=llm", "labelling.llm.url"),
        (["best"], "evaluate.cumulants={kl: a.py:f}", "built-in"),
    ],
)
def test_mistakes_are_named(bench, candidates, setting, message):
    with pytest.raises(UserError, match=message):
        bench.evaluate(candidates, setting)
