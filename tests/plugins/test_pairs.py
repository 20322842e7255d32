"""Two texts as one input: as their own libraries read them, and from tables."""

import functools
import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
import toys
from haltwise.cli import main
from haltwise.deploy.pyfunc import _load_pyfunc
from haltwise_runtime.preprocessing.segmenting import segmented
from servers import STORED

WORDS = st.lists(st.sampled_from(["spy", "salt", "kitten", "a", "xyz", "07"]), min_size=1, max_size=45).map(" ".join)


@pytest.fixture(scope="module")
def both(converted):
    @functools.cache
    def get(kind):
        original, ours = converted(kind)
        return hf.AutoTokenizer.from_pretrained(original), haltwise.load(ours)

    return get


def matches(count):
    """Whether the second text has the first's kind of word. Neither text tells that alone."""
    firsts, seconds = toys.texts(count), toys.texts(count, seed=1)
    shifted = (seconds[(index + count * (index % 2)) % len(seconds)] for index in range(len(firsts)))
    return [(a, b, "same" if one == other else "other") for (a, one), (b, other) in zip(firsts, shifted, strict=True)]


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@settings(max_examples=60)
@given(first=WORDS, second=WORDS)
def test_ids_types_and_truncation_are_those_of_transformers(both, kind, first, second):
    tokenizer, model = both(kind)
    values, limit = model._loaded.read((first, second)).values.numpy(), model._loaded.modality.options.max_tokens
    theirs = tokenizer(first, second, truncation=True, max_length=limit)
    assert np.maximum(values, ~values).tolist() == theirs["input_ids"]
    assert (values < 0).argmax() == theirs.sequence_ids().index(1)
    assert kind != "bert" or (values < 0).tolist() == theirs["token_type_ids"]


@pytest.mark.parametrize("kind", ["bert", "roberta", "albert", "distilbert", "mpnet"])
def test_a_converted_classifier_answers_pairs_as_its_source_does(converted, both, kind):
    (tokenizer, model), source = both(kind), hf.AutoModelForSequenceClassification.from_pretrained(converted(kind)[0])
    pairs = [("the spy", "very salt"), ("a kitten " * 30, "of some " * 200), ("salt", "")]
    limit = model._loaded.modality.options.max_tokens
    with torch.no_grad():
        inputs = tokenizer(pairs, padding=True, truncation=True, max_length=limit, return_tensors="pt")
        scores, ids = source(**inputs).logits.softmax(dim=1).max(dim=1)
    *found, single = model.predict([*pairs, "the spy"])
    assert [each.label for each in found] == [source.config.id2label[each] for each in ids.tolist()]
    assert [each.score for each in found] == pytest.approx(scores.tolist(), abs=1e-4)
    assert (found[0].input, single.input) == (["the spy", "very salt"], "the spy")


def test_a_converted_regressor_gives_its_sources_value(converted, both):
    (tokenizer, model), source = (
        both("similarity"),
        hf.AutoModelForSequenceClassification.from_pretrained(converted("similarity")[0]),
    )
    wanted = source(**tokenizer("the spy", "very salt", return_tensors="pt")).logits.item()
    assert model.predict([("the spy", "very salt")])[0].value == pytest.approx(wanted, abs=1e-4)


def test_a_column_of_files_is_the_input_even_beside_a_pair(tmp_path):
    files = sorted(toys.write_pictures(tmp_path, 10).glob("*/*.png"))
    rows = [("image", "question", "context", "label"), *((each, "what", "this", each.parent.name) for each in files)]
    assert haltwise.check_data("classify", toys.write_csv(tmp_path / "a.csv", rows))["modality"] == "image"


def test_a_model_that_was_stored_without_types_refuses_a_pair():
    with pytest.raises(haltwise.HaltwiseError, match="reads one text, or a list of words, but this is a pair"):
        haltwise.load(STORED / "bert").predict([("how are you", "i am fine")])


@pytest.mark.parametrize("names", [("question", "context"), ("Sentence A", "Sentence B"), ("premise", "hypothesis")])
def test_two_columns_of_usual_names_are_a_pair(tmp_path, names):
    rows = matches(20)
    table = toys.write_csv(tmp_path / "pairs.csv", [("label", *names[::-1]), *(each[::-1] for each in rows)])
    preview = haltwise.check_data("classify", table)["preview"]
    assert {(*each["input"], each["target"]) for each in preview} <= {*rows}


def test_other_columns_are_named_and_an_unclear_choice_is_refused(tmp_path):
    rows = [(a, b, a, b, label) for a, b, label in matches(20)]
    table = toys.write_csv(tmp_path / "pairs.csv", [("text", "text_pair", "premise", "hypothesis", "label"), *rows])
    with pytest.raises(haltwise.HaltwiseError, match="several columns could be the pair"):
        haltwise.check_data("classify", table)
    first = haltwise.check_data("classify", table, overrides=["data.input_column=[hypothesis,text]"])["preview"][0]
    assert tuple(first["input"][::-1]) in {each[:2] for each in rows}
    alone = haltwise.check_data("classify", table, overrides=["data.input_column=text"])["preview"][0]
    assert alone["input"] in {each[0] for each in rows}


@pytest.mark.slow
def test_a_model_learns_what_neither_text_tells_alone(tmp_path, capsys):
    table = toys.write_csv(tmp_path / "pairs.csv", [("text", "text_pair", "label"), *matches(150)])
    model = toys.train(table, folder := tmp_path / "model", {"modality.drop_rate": 0, "core.max_steps": 2})
    assert haltwise.evaluate(model, table)["metrics"]["accuracy"] > 0.85
    frame = pd.read_csv(table)[::41]
    labels = [each.label for each in model.predict(zip(frame["text"], frame["text_pair"], strict=True))]
    assert [each.label for each in model.predict(frame)] == labels
    assert [each["label"] for each in _load_pyfunc(str(folder)).predict(frame)] == labels
    capsys.readouterr()
    assert main(["predict", str(folder), "the spy", "a martini", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["input"] == ["the spy", "a martini"]
    with pytest.raises(haltwise.HaltwiseError, match="each input of this model is two texts"):
        model.predict(["the spy"])
    with pytest.raises(haltwise.HaltwiseError, match="each input is two texts, in columns such as text and text_pair"):
        model.predict(frame[["text"]])


def test_sentences_end_at_stops_but_not_after_initials_or_abbreviations():
    text = 'J. Watt came in 1781. "Why?" He had approx. ten horses.\nNo more'
    _, places = segmented("sentence", text, [each.span() for each in re.finditer(r"\S+", text)], ())
    sentences = ["J. Watt came in 1781.", '"Why?"', "He had approx. ten horses.", "No more"]
    assert [text[start:end] for start, end in places] == sentences
