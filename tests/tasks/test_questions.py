"""Extractive questions: spans as the source's logits give them, windows, SQuAD's files and its scores."""

import functools
import json
import random

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
import haltwise_runtime
import toys
from approximate import approximately
from haltwise_search.answers import Span, found_in, listed_answers
from haltwise_search.questions import QuestionAnswering
from servers import STORED, served

HALTING = STORED.with_name("format-2") / "accelerated-questions"
CONTEXT = "The spy (ada) had salt. It was 'good', he said. No one came. A cat-like spy left."
TEXTS = st.lists(st.sampled_from(["spy", "salt", "(ada),", "cat.", "Xy", "no"]), min_size=1, max_size=14).map(" ".join)


@pytest.fixture(scope="module")
def both(converted):
    @functools.cache
    def get(kind):
        original, ours = converted(kind)
        source = hf.AutoModelForQuestionAnswering.from_pretrained(original)
        return hf.AutoTokenizer.from_pretrained(original), source, haltwise.load(ours)

    return get


@torch.no_grad()
def best_span(source, encoding):
    """By trying every start and end. Its logits' sum, its characters, and its probability."""
    given = {name: torch.tensor([encoding[name]]) for name in ("input_ids", "token_type_ids") if name in encoding}
    output, own = source(**given), [index for index, side in enumerate(encoding["sides"]) if side == 1]
    starts, ends = output.start_logits[0], output.end_logits[0]
    total, first, last = max((float(starts[a] + ends[b]), a, b) for a in own for b in own if 0 <= b - a < 30)
    spans = [
        [encoding["offsets"][n] for n in own if encoding["words"][n] == encoding["words"][at]] for at in (first, last)
    ]
    score = (total - starts[[0, *own]].logsumexp(0) - ends[[0, *own]].logsumexp(0)).exp()
    return total, spans[0][0][0], spans[1][-1][1], float(score)


def windows(tokenizer, question, context, limit):
    room = limit - len(tokenizer([(question, "")])["input_ids"][0])
    options = {"truncation": "only_second", "max_length": limit, "stride": room // 2, "return_overflowing_tokens": True}
    found = tokenizer([(question, context)], **options)
    for index, each in enumerate(found.encodings):
        places = {"sides": each.sequence_ids, "offsets": each.offsets, "words": each.word_ids}
        yield {name: rows[index] for name, rows in found.items()} | places


@pytest.mark.parametrize("kind", ["questions", "questions-bpe"])
@settings(max_examples=15)
@given(context=TEXTS, repeats=st.sampled_from([1, 6]))
def test_the_span_is_the_best_in_any_of_the_sources_windows(both, kind, context, repeats):
    (tokenizer, source, model), context = both(kind), " ".join(f"{context} {'abcdef'[n]}" for n in range(repeats))
    limit = model._loaded.modality.options.max_tokens
    _, start, end, score = max(best_span(source, each) for each in windows(tokenizer, "who?", context, limit))
    (found,) = model.predict([("who?", context)])
    assert (found.answer, context[found.start : found.end]) == (context[start:end].strip(),) * 2
    assert (found.end, found.score) == (end, pytest.approx(score, abs=1e-4))


def test_an_empty_context_and_a_question_that_fills_the_model_are_named(both):
    model = both("questions")[2]
    faults = {"context is empty": ("who?", " "), "question is too long": ("spy " * 70, CONTEXT), "two texts": "who?"}
    faults["only a reranker"] = "who?", [CONTEXT, CONTEXT]
    for cause, source in faults.items():
        with pytest.raises(haltwise.HaltwiseError, match=cause):
            model.predict([source])
    assert model.predict([{"question": "spy " * 50, "context": "salt"}])[0].answer == "salt"


def test_the_question_goes_as_deep_as_the_deepest_sentence():
    (found,) = haltwise.load(HALTING).predict([("who?", CONTEXT[:60])], threshold=0.52)
    assert len(found.steps) == 4
    assert found.steps[0] == max(found.steps) > min(found.steps)


def test_an_export_and_the_server_answer_alike(exported):
    pairs, folder = [("who had salt?", CONTEXT), ("who?", CONTEXT * 4)], exported("format-2/accelerated-questions")[0]
    wanted = [approximately(vars(each)) for each in haltwise.load(HALTING).predict(pairs, threshold=0.52)]
    assert [vars(each) for each in haltwise_runtime.load(folder).predict(pairs, threshold=0.52)] == wanted
    with served(folder) as client:
        assert client.post("/predict", json={"inputs": pairs, "threshold": 0.52}).json()["predictions"] == wanted
        body = {"question": pairs[0][0], "context": CONTEXT, "threshold": 0.52}
        assert client.post("/predict", json=body).json()["predictions"] == wanted[:1]
        assert "two strings" in client.post("/predict", json={"inputs": ["who?", CONTEXT]}).json()["error"]


def test_scores_are_squads():
    task, golds = (
        QuestionAnswering(QuestionAnswering.Options()),
        [["the Denver Broncos", "Broncos"], ["in 1781"], [], []],
    )
    answers = [{"answer": each} for each in ("Denver Broncos.", "late in May 1781", "", "Watt")]
    metrics = task.metrics(answers, [[Span(text, 0, 0) for text in each] for each in golds])
    assert metrics == pytest.approx({"exact_match": 2 / 4, "f1": (1 + 2 / 3 + 1 + 0) / 4})


@pytest.mark.parametrize(
    "cell",
    [
        '{"text": ["spy"], "answer_start": [72]}',
        "{'text': array(['spy'], dtype=object), 'answer_start': array([72], dtype=int32)}",
        "{'answer_start': [70], 'text': [' spy']}",
        '[{"text": "spy", "answer_start": 72}]',
        "[{'text': 'spy', 'answer_start': 72}]",
    ],
)
def test_answers_are_read_as_tools_print_them(cell):
    assert [found_in(CONTEXT, *each) for each in listed_answers(cell)] == [Span("spy", 72, 75)]


@given(st.text(max_size=30))
def test_any_cell_gives_answers_or_a_clear_error(cell):
    try:
        spans = [found_in(f"a {cell} b", *each) for each in listed_answers(cell)]
    except haltwise.HaltwiseError:
        return
    assert all(f"a {cell} b"[each.start : each.end].lower().split() == each.text.lower().split() for each in spans)


def write_squad(path, count):
    """The answer is the salty word, and a quarter of the contexts have none."""
    generator, paragraphs = random.Random(0), []
    for number in range(count):
        words = generator.choices([*toys.WORDS["007"], "the", "of.\n"], k=generator.randint(4, 40))
        words.insert(generator.randrange(len(words)), salt := generator.choice([*toys.WORDS["NA"], "a"]))
        answers = [] if salt == "a" else [{"text": salt, "answer_start": " ".join(words).index(salt)}]
        asked = {"id": str(number), "question": "which?", "answers": answers, "is_impossible": not answers}
        paragraphs.append({"context": " ".join(words), "qas": [asked]})
    path.write_text(json.dumps({"version": "v2.0", "data": [{"title": "salt", "paragraphs": paragraphs}]}))
    return path


def test_a_fault_in_squads_json_is_named_by_its_place(tmp_path):
    whole = json.loads((path := write_squad(tmp_path / "questions.json", 30)).read_text())
    whole["data"][0]["paragraphs"][3]["qas"][0] |= {"answers": [{"text": "lead"}], "is_impossible": False}
    del whole["data"][0]["paragraphs"][5]["qas"][0]["question"]
    path.write_text(json.dumps(whole), "utf-16")
    report = haltwise.check_data("answer", path)
    problems = {each["where"].split(", ")[1]: each["cause"] for each in report["problems"] if each["is_error"]}
    assert problems.keys() == {f"data[0] paragraphs[{index}] qas[0]" for index in (3, 5)}
    assert "'lead' is not in its context" in problems["data[0] paragraphs[3] qas[0]"]
    assert report["preview"][0]["input"][0] == "which?"


@pytest.mark.slow
def test_accelerate_fits_a_matcher_and_keeps_the_sources_answers(tmp_path, converted, monkeypatch):
    for name in ("fitting._FEWEST_UPDATES", "matching._UPDATES"):
        monkeypatch.setattr(f"haltwise.acceleration.{name}", 20)
    original, ours = converted("questions")
    data, pairs = write_squad(tmp_path / "questions.json", 90), [("who?", CONTEXT)]
    haltwise.accelerate(original, data, tmp_path / "fast", agreement=0.9)
    fast, (wanted,) = haltwise.load(tmp_path / "fast"), haltwise.load(ours).predict(pairs)
    assert fast.network.core.matcher.gains.all()
    assert vars(fast.predict(pairs, threshold=1)[0]) == approximately(vars(wanted))
    frame = haltwise.trace(fast, data, split="validation", details=False)
    assert {"question", "answer"} <= {*frame["region"]}


@pytest.mark.slow
def test_a_model_learns_from_windows_to_find_the_answer_or_none(tmp_path):
    data, settings = write_squad(tmp_path / "questions.json", 200), {"modality.max_tokens": 24}
    model = haltwise.train("answer", data, tmp_path / "model", overrides=toys.QUICK | settings)
    assert haltwise.evaluate(model, data)["metrics"]["exact_match"] >= 0.9
    far, none = model.predict([("which?", "the spy " * 40 + "metal of."), ("which?", "the spy " * 40)])
    assert (far.answer, far.start, far.end, none.answer) == ("metal", 320, 325, "")
