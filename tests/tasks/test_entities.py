"""Entities against transformers' pipeline, and documents in windows against short texts."""

import random
import re
import shutil

import pandas as pd
import pytest
import transformers

import haltwise
import toys
from approximate import approximately
from haltwise.cli import main
from haltwise_classification.tagging import Tagging
from haltwise_runtime.decoding.entities import Tagged, Window, entities, stitched

TEXTS = [
    "(spy) met Ada's salt-spy in Paris,London.",
    "  two  spaces,\ta tab\nand a line ",
    "Ünknown ねこ, e\u0301clair \u200b [SEP] <unk> 🙂spy",
    "spy",
    "... (saltsalt)",
]
KINDS = ["names", "names-bpe", "names-unigram"]
NAMES, PLAIN = ["Ada Lovelace", "Grace Brewster Hopper", "Alan"], ["the", "a", "saw", "met", "and", "then"]
STORED = toys.ROOT / "tests/released/format-1"


@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
@pytest.mark.parametrize("kind", [*KINDS, "names-distilbert"])
def test_entities_are_those_of_the_pipeline(converted, kind):
    original, folder = converted(kind)
    pipeline = transformers.pipeline("ner", str(original), aggregation_strategy="first", device="cpu")
    results = haltwise.load(folder).predict(TEXTS)
    for text, result in zip(TEXTS, results, strict=True):
        theirs = [(each["entity_group"], each["start"], each["end"], float(each["score"])) for each in pipeline(text)]
        keys = ("label", "start", "end", "score", "text")
        assert result.entities == approximately([dict(zip(keys, (*e, text[e[1] : e[2]]), strict=True)) for e in theirs])
        assert len(result.labels) == len(result.scores) == len(text.split())
    assert sum(len(each.entities) for each in results) > len(TEXTS)


@pytest.mark.parametrize("kind", KINDS)
def test_a_word_in_brackets_has_the_tag_of_its_first_letters(converted, kind):
    original, folder = converted(kind)
    tokens = transformers.AutoTokenizer.from_pretrained(original)(text := "a (salt)", return_tensors="pt")
    logits = transformers.AutoModelForTokenClassification.from_pretrained(original)(**tokens).logits
    wanted = logits[0, tokens.char_to_token(text.index("s"))].softmax(dim=0).max().item()
    assert haltwise.load(folder).predict([text])[0].scores[1] == pytest.approx(wanted, 1e-4)


def test_the_tokens_that_a_tagger_reads_are_marked(converted):
    loaded = haltwise.load(converted("names")[1])._loaded
    tokens = loaded.network.encoder(haltwise.Batch.of([loaded.modality.read(each) for each in ("(saltsalt) abc", "a")]))
    assert tokens.is_read.int().tolist() == [[0, 1, 1, 0, 1, 1, 0, 0, 0], [0, 1, 0, 0, 0, 0, 0, 0, 0]]


def sentence(generator, length):
    words, tags = [], []
    for _ in range(length):
        name = generator.choice(NAMES).split() if generator.random() < 0.4 else []
        words += [*name, generator.choice(PLAIN)]
        tags += [*["B-PER", "I-PER", "I-PER"][: len(name)], "O"]
    return " ".join(words), tags


@pytest.fixture(scope="module")
def learned(tmp_path_factory):
    """A tagger of 24 tokens, some of whose training rows are far longer."""
    generator, folder = random.Random(0), tmp_path_factory.mktemp("tagger")
    rows = [sentence(generator, 40 if n % 20 == 0 else generator.randint(2, 8)) for n in range(300)]
    overrides = toys.QUICK | {"modality.max_tokens": 24, "trainer.max_epochs": 12, "halting.threshold": 1.0}
    with pytest.warns(haltwise.Notice, match="is cut there"):
        haltwise.train("tag", tuple(map(list, zip(*rows, strict=True))), folder, overrides=overrides, device="cpu")
    return folder


def names_in(text):
    return [("PER", each[0], *each.span()) for each in re.finditer("|".join(NAMES), text)]


def found_in(result):
    return [(each["label"], each["text"], each["start"], each["end"]) for each in result["entities"]]


@pytest.mark.slow
def test_a_document_has_one_tag_for_each_word_and_whole_entities(learned, recwarn):
    text, tags = sentence(random.Random(1), 300)
    text, model = "\n " + text.replace(" saw ", "  saw\n"), haltwise.load(learned)
    whole, listed = model.predict([text, text.split()])
    assert whole.labels == listed.labels == tags
    assert len(whole.steps) == len(whole.scores) == len(tags)
    assert found_in(vars(whole)) == names_in(text)
    assert found_in(vars(listed)) == names_in(" ".join(text.split()))
    assert not recwarn.list


@pytest.mark.slow
def test_a_document_is_scored_traced_and_explained(learned, tmp_path, hasty):
    texts, tags = zip(*(sentence(random.Random(n), length) for n, length in enumerate((90, 3, 50))), strict=True)
    data = (list(texts), list(tags))
    assert haltwise.evaluate(learned, data)["metrics"]["f1"] == 1
    trace = haltwise.trace(learned, data)
    wanted = [pair for text, own in zip(*data, strict=True) for pair in zip(text.split(), own, strict=True)]
    assert list(zip(trace["text"], trace["segment_label"], strict=True)) == wanted
    assert main(["predict", str(learned), texts[0], "--explain", str(page := tmp_path / "page.html")]) == 0
    assert page.read_text().count(">Hopper<") == texts[0].count("Hopper") > 0
    with pytest.raises(haltwise.HaltwiseError, match=f"there are 3 tags, but the input has {len(tags[0])} "):
        haltwise.evaluate(learned, ([texts[0]], [tags[0][:3]]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("limit", [3, 8, 64])
@pytest.mark.parametrize(
    "text",
    ["spy (salt) " * 90, "a,b." * 200, "spy " + "x" * 5000 + " salt", "spy" + " " * 5000 + "salt \u200b " * 40],
    ids=["words", "no spaces", "a long word", "a long gap"],
)
def test_windows_cover_any_text_once(converted, kind, limit, text):
    model = haltwise.load(converted(kind)[1], overrides={"modality.max_tokens": limit})
    (result,) = model.predict([text := text if limit > 3 else text[:600]], batch_size=256)
    words = text.split()
    assert len(result.labels) == len(words)
    assert all(score > 0 for word, score in zip(words, result.scores, strict=True) if word != "\u200b")
    assert len(result.steps) == sum(score > 0 for score in result.scores)
    edges = [edge for each in result.entities for edge in (each["start"], each["end"])]
    edges = edges if kind == "names" else edges[::2]  # In the others, two tokens may share a character.
    assert edges == sorted(edges)
    assert all(text[each["start"] : each["end"]] == each["text"] for each in result.entities)


def test_windows_meet_outside_an_entity_that_they_see_differently():
    def window(first, tags):
        return Window(first, [Tagged(2 * n, 2 * n + 1, tag, 1.0) for n, tag in enumerate(tags.split(), first)], [])

    words, _, taken = stitched([window(0, "O O O O O B-X I-X I-X O O"), window(2, "O O O O B-X I-X O O O O")])
    assert [each["text"] for each in entities(" ".join("abcdefghijkl"), list(words.values()))] == ["g h"]
    assert taken == [0, 1, 2, 3, *range(12, 20)]


@pytest.mark.parametrize("name", ["tagging", "bert-tagger"])
def test_a_stored_tagger_has_the_entities_of_its_words(name):
    model = haltwise.load(STORED / name)
    words = ["New York", "agent", "salt,", "(spy)", "kitten", "the", "metal"]
    (result,), text = model.predict([words]), " ".join(words)
    tagged = " ".join(word for word, tag in zip(words, result.labels, strict=True) if tag != "O")
    assert " ".join(text[each["start"] : each["end"]] for each in result.entities) == tagged != ""
    assert " ".join(each["text"] for each in result.entities) == tagged


@pytest.mark.slow
def test_a_conversion_keeps_its_entities_when_exported_or_taught_its_exits(converted, tmp_path):
    folder, texts = shutil.copytree(converted("names")[1], tmp_path / "model"), [*TEXTS, "spy (salt) " * 40]
    wanted = approximately([each.entities for each in haltwise.load(folder).predict(texts)], 1e-4, 1e-5)
    haltwise.export(folder, tmp_path / "export")
    assert [each.entities for each in haltwise.load(tmp_path / "export").predict(texts)] == wanted
    data = pd.DataFrame({"text": [f"{text} {n}" for text in texts for n in range(4)]})
    overrides = {"trainer.max_steps": 2, "modality.drop_rate": 0.2}
    taught = haltwise.train("distil", data, tmp_path / "taught", init=folder, overrides=overrides)
    assert [each.entities for each in taught.predict(texts, threshold=1.0)] == wanted


@pytest.mark.slow
def test_a_stored_conversion_exports(tmp_path):
    haltwise.export(STORED / "bert-tagger", tmp_path / "export")
    ours, theirs = (haltwise.load(each).predict(TEXTS[:2]) for each in (tmp_path / "export", STORED / "bert-tagger"))
    assert [vars(each) for each in ours] == approximately([vars(each) for each in theirs], 1e-4, 1e-5)


def test_agreement_is_f1_over_entities_and_else_over_classes():
    def answer(*places):
        return {"labels": ["O"] * 99, "entities": [{"label": "X", "start": start, "end": end} for start, end in places]}

    task = Tagging(Tagging.Options())
    task.restore({"labels": ["B-X", "O"]})
    assert task.agreement([answer((0, 1), (2, 4)), answer()], [answer((0, 1), (2, 3)), answer((2, 4))]) == 2 / 5
    assert task.agreement([answer()], [answer()]) == 1
    assert task.agreement([{"labels": ["B-X", "O", "O"]}], [{"labels": ["B-X", "O", "B-X"]}]) == pytest.approx(2 / 3)
    task.restore({"labels": ["noun", "verb"], "counts": [1, 1]})
    ours, full = ({"labels": each.split()} for each in ("noun noun verb", "noun verb verb"))
    assert task.agreement([ours], [full]) == pytest.approx(2 / 3)
