"""Several labels an input, tags, and class weights."""

import json
import math
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score

import haltwise
import toys
from components import built_in
from haltwise import HaltwiseError

Classification, MultiLabel, Tagging = (built_in("tasks", name) for name in ("classification", "multilabel", "tagging"))
TOPICS = {"Salt": "sodium", "007": "martini", "猫": "kitten"}
HELD = [[label for bit, label in enumerate(TOPICS) if number >> bit & 1] for number in range(160)]
TEXTS = [" ".join([f"note {number}", *map(TOPICS.get, held)]) for number, held in enumerate(HELD)]


NO_BATCH = haltwise.Batch(torch.zeros(0), torch.zeros(0), (), ())


def fitted(cls, targets, **options):
    task = cls(cls.Options(**options))
    task.restore(json.loads(json.dumps(task.fit([haltwise.Example(None, each, "here") for each in targets]))))
    return task


def cells(write):
    return lambda path: toys.write_csv(path, [("text", "labels"), *zip(TEXTS, map(write, HELD), strict=True)])


def flags(yes, no):
    rows = [
        (index, text, *(yes if label in held else no for label in TOPICS))
        for index, (text, held) in enumerate(zip(TEXTS, HELD, strict=True))
    ]
    return lambda path: toys.write_csv(path, [("id", "text", *TOPICS), *rows])


FORMS = {
    "semicolons": cells("; ".join),
    "bars": cells("|".join),
    "commas": cells(",".join),
    "json": cells(json.dumps),
    "pandas": cells(repr),
    "numpy": cells(lambda held: str(np.array(held))),
    "tuples": cells(lambda held: repr(tuple(held))),
    "sets": cells(lambda held: repr(set(held))),
    "label studio": cells(lambda held: json.dumps({"choices": held}) if len(held) > 1 else "".join(held)),
    "postgres": cells(lambda held: "{" + ",".join(held) + "}"),
    "spark": cells(lambda held: "[" + ", ".join(held) + "]"),
    "objects": cells(lambda held: json.dumps({label: float(label in held) for label in TOPICS})),
    "numpy scalars": cells(lambda held: repr(list(np.array(held)))),
    "decimal commas": flags("1,0", "0,0"),
    "columns": flags(1, 0),
    "spreadsheet": flags("TRUE", ""),
    "lists": lambda path: (TEXTS, HELD),
    "matrix": lambda path: {
        "x": TEXTS,
        "y": np.array([[each in held for each in TOPICS] for held in HELD]),
        "classes": list(TOPICS),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_writing_several_labels_reads_alike(tmp_path, form):
    store = toys.prepare(FORMS[form](tmp_path / "topics.csv"), preset="multilabel").train
    assert len(store) == 128
    assert list(map(set, store.targets)) == [set(HELD[TEXTS.index(each.source)]) for each in store.examples]


def test_flag_columns_can_be_chosen_and_a_bad_flag_is_named(tmp_path):
    path, chosen = flags(1, 0)(tmp_path / "topics.csv"), {"data.target_column": ["salt", "007"]}
    assert toys.prepare(path, chosen, "multilabel").loaded.states["task"]["labels"] == ["007", "Salt"]
    path.write_text(path.read_text().replace("note 1 sodium,1", "note 1 sodium,-1"))
    with pytest.raises(HaltwiseError, match=r"topics\.csv:3: the label 'Salt' is marked '-1'"):
        toys.prepare(path, chosen, "multilabel")


def test_classify_points_to_multilabel(tmp_path):
    with pytest.raises(HaltwiseError, match="preset multilabel"):
        toys.prepare((TEXTS, HELD))
    with pytest.warns(haltwise.Notice, match="preset multilabel"):
        toys.prepare(cells(lambda held: ";".join(held) or "none")(tmp_path / "topics.csv"))


@pytest.mark.slow
def test_a_multilabel_model_learns_and_reloads(tmp_path):
    data = FORMS["columns"](tmp_path / "topics.csv")
    haltwise.train(
        "multilabel",
        data,
        tmp_path / "model",
        overrides={**toys.QUICK, "modality.drop_rate": 0, "optimizer.lr": 0.01, "trainer.max_epochs": 24},
    )
    both, neither = haltwise.load(tmp_path / "model").predict(["note 7 martini kitten", "note 88"])
    assert (sorted(both.labels), neither.labels) == (["007", "猫"], [])
    (every,) = haltwise.load(tmp_path / "model", overrides={"task.min_score": 0}).predict(["note 9 sodium"])
    assert (every.labels[0], len(every.scores)) == ("Salt", 3)
    assert haltwise.evaluate(tmp_path / "model", data)["metrics"]["auroc"] > 0.99


@settings(max_examples=25)
@given(st.integers(0, 999))
def test_auroc_and_f1_are_scikit_learns_with_ties_and_on_any_draw(seed):
    generator = np.random.default_rng(seed)
    truth = np.vstack([np.ones(3), np.zeros(3), generator.random((30, 3)) < 0.4]).astype(int)
    logits, task = (
        (truth + generator.integers(-2, 2, truth.shape) + 0.5).astype(np.float32),
        fitted(MultiLabel, truth.tolist()),
    )
    answers, targets = (
        task.decode(torch.from_numpy(logits), NO_BATCH),
        [task.check(row, None) for row in truth.tolist()],
    )
    metrics, drawn = task.metrics(answers, targets), [0, 1, *generator.integers(32, size=30).tolist()]
    assert metrics["auroc"] == pytest.approx(roc_auc_score(truth, logits))
    assert metrics["auroc/2"] == pytest.approx(roc_auc_score(truth[:, 2], logits[:, 2]))
    assert metrics["f1"] == pytest.approx(f1_score(truth, logits > 0, average="micro"))
    assert task.resampler(answers, targets)(drawn) == pytest.approx(roc_auc_score(truth[drawn], logits[drawn]))


def test_class_weights_by_hand_and_only_in_training():
    task = fitted(Classification, ["a"] * 9 + ["b"], class_weights="balanced", label_smoothing=0)
    head, even = task.head(4), torch.zeros(2, 2)
    assert (head.loss(even, [0, 1]) / math.log(2)).tolist() == pytest.approx([10 / 18, 10 / 2])
    assert (head.eval().loss(even, [0, 1]) / math.log(2)).tolist() == pytest.approx([1, 1])
    given, true = list("aaabab"), list("aaaabb")
    metrics = task.metrics([{"label": each} for each in given], true)
    assert metrics[task.metric] == pytest.approx(balanced_accuracy_score(true, given)) != metrics["accuracy"]
    head = fitted(MultiLabel, ["a", "", "", ""], class_weights="balanced").head(4)
    assert (head.loss(torch.zeros(2, 1), [torch.ones(1), torch.zeros(1)]) / math.log(2)).tolist() == pytest.approx(
        [3, 1]
    )
    assert fitted(Tagging, ["7 7 8"], class_weights={7: 3}).head(4).weights.tolist() == [3, 1]
    with pytest.raises(HaltwiseError, match="names 'c', which is no class"):
        fitted(Classification, "ab", class_weights={"c": 2}).head(4)


def test_spans_and_f1_by_hand():
    loose = ["B-PER", "I-PER", "B-PER", "O", "I-LOC", "I-PER", "S-LOC", "B-X", "E-X", "I-X"]
    strict = ["B-PER", "I-PER", "B-PER", "O", "B-LOC", "B-PER", "B-LOC", "B-X", "I-X", "B-X"]
    task = fitted(Tagging, [strict])
    assert task.metrics([{"labels": loose}], [strict])["f1"] == 1
    assert task.metrics([{"labels": loose}], [[*strict[:2], *["O"] * 8]])["f1"] == pytest.approx(2 / (7 + 1))
    true, given = ["B-PER", "I-PER", "O", "B-LOC"], ["B-PER", "O", "O", "B-LOC"]
    assert fitted(Tagging, [true]).metrics([{"labels": given}], [true]) == {
        "f1": 0.5,
        "accuracy": 0.75,
        "f1/LOC": 1,
        "f1/PER": 0,
    }
    true, given = list("aabbcc"), list("abbbca")
    assert fitted(Tagging, [true]).metrics([{"labels": given}], [true])["f1"] == pytest.approx(
        f1_score(true, given, average="macro")
    )


def sentences(count):
    generator, things = (
        random.Random(0),
        [[("Ada", "B-PER"), ("O'Neil", "I-PER")], [("U.S.", "B-LOC")], [("#", "O")], [("saw", "O")]],
    )
    return [
        [(str(number), "O"), *(pair for thing in generator.choices(things, k=3) for pair in thing)]
        for number in range(count)
    ]


TAGGED = {
    "a.conll": lambda pairs: (
        "-DOCSTART- -X- O\r\n\r\n" + "".join(f"{word} NN {tag}\r\n" for word, tag in pairs) + "\r\n"
    ),
    "a.conllu": lambda pairs: (
        "# text = x\n1-2"
        + "\t_" * 9
        + "\n"
        + "".join(f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, (word, tag) in enumerate(pairs, 1))
        + "\n"
    ),
    "a.jsonl": lambda pairs: (
        json.dumps(dict(zip(("tokens", "ner_tags"), zip(*pairs, strict=True), strict=True))) + "\n"
    ),
    "b.jsonl": lambda pairs: (
        json.dumps({"text": "  ".join(each[0] for each in pairs), "tags": " ".join(each[1] for each in pairs)}) + "\n"
    ),
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_tagged_format_gives_each_word_its_tag(tmp_path, name):
    (path := tmp_path / name).write_bytes("".join(map(TAGGED[name], sentences(20))).encode())
    store = toys.prepare(path, preset="tag").train
    assert len(store) == 16
    for index, example in enumerate(store.examples):
        text = store.modality.decode(example.source)
        words = [text[start:end] for start, end in store[index].segments.places.int().tolist()]
        assert list(zip(words, store.targets[index], strict=True)) == sentences(20)[int(words[0])]


def test_a_missing_tag_is_named_with_its_line(tmp_path):
    (path := tmp_path / "a.conll").write_text("Ada B-PER\nsaw\n\n" + "".join(map(TAGGED["a.conll"], sentences(20))))
    with pytest.raises(HaltwiseError, match=r"a\.conll:2: this line has no tag"):
        toys.prepare(path, preset="tag")
    with pytest.raises(HaltwiseError, match="2 tags, but the input has 3 segments"):
        toys.prepare(([f"a b {n}" for n in range(20)], ["x y"] + ["x y x"] * 19), preset="tag")


@pytest.mark.slow
def test_a_tagger_learns_words(tmp_path):
    (path := tmp_path / "a.conll").write_text("".join(map(TAGGED["a.conll"], sentences(120))))
    model = haltwise.train("tag", path, tmp_path / "model", overrides=toys.QUICK)
    spaced, listed = model.predict(["Ada O'Neil saw U.S.", ["Ada", "O'Neil", "saw", "U.S."]])
    assert spaced.labels == listed.labels == ["B-PER", "I-PER", "O", "B-LOC"]
    assert len(spaced.steps) == len(spaced.scores) == 4


@pytest.mark.slow
def test_a_tagger_labels_every_place_of_padded_arrays_through_a_stride(tmp_path):
    generator = np.random.default_rng(0)
    y = generator.integers(0, 2, (120, 8)).repeat(2, axis=1)
    data = {
        "x": generator.normal(y, 0.1),
        "y": y,
        "lengths": generator.integers(5, 17, 120),
        "classes": ["low", "high"],
    }
    model = haltwise.train("tag", data, tmp_path, overrides={**toys.QUICK, "encoder.stride": 2, "modality.segment": 4})
    assert model.predict([np.array([0.0, 0, 1, 1, 0, 0, 1])])[0].labels == [
        "low",
        "low",
        "high",
        "high",
        "low",
        "low",
        "high",
    ]
    assert haltwise.evaluate(model, data)["metrics"]["f1"] > 0.95


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=6), max_size=30)
    | st.lists(st.integers(-9, 999), max_size=50)
)
def test_a_list_comes_back_however_it_was_printed(items):
    for printed in (json.dumps(items), repr(items), repr(tuple(items)), str(np.array(items)), repr([*np.array(items)])):
        assert haltwise.read_list(printed) == items


def test_flags_may_be_written_as_numpy_saves_them(tmp_path):
    rows = [(f"text {n}", f"{n % 2:.18e}", f"{n < 5:.18e}") for n in range(20)]
    report = haltwise.check_data("multilabel", toys.write_csv(tmp_path / "a.csv", [("text", "odd", "low"), *rows]))
    assert {label: sum(counts.values()) for label, counts in report["classes"].items()} == {"odd": 10, "low": 5}


def test_a_vector_of_r_is_a_list():
    assert [haltwise.read_list(cell) for cell in ('c("a", "b c")', "character(0)")] == [["a", "b c"], []]


@pytest.mark.parametrize("cell", ["(none)", "('a')", "(1)", "[laughs]", "{'a': 1}", "", "[", "[1.2.3]"])
def test_other_text_is_no_list(cell):
    assert haltwise.read_list(cell) is None


def test_what_may_be_meant_otherwise_gets_a_notice(tmp_path):
    with pytest.warns(haltwise.Notice, match="task.separator"):
        fitted(MultiLabel, ["a", "b", "a b"])
    rows = [(f"note {n}", n % 2, n % 3 % 2, -1 if n == 7 else n % 2, n % 5) for n in range(60)]
    data = toys.write_csv(tmp_path / "a.csv", [("text", "a", "b", "unsure", "group"), *rows])
    with pytest.warns(haltwise.Notice) as notices:
        toys.prepare(data, preset="multilabel")
    said = " ".join(str(each.message) for each in notices)
    assert "'unsure' is not taken for a label, as it holds '-1'" in said
    assert "data.group_column=group" in said


def test_padded_tags_are_cut_and_never_become_a_class():
    x, y = np.random.default_rng(0).normal(size=(40, 9, 2)), np.tile([0, 1, 0, 1, 1, 0, -100, -100, -100], (40, 1))
    with pytest.warns(haltwise.Notice, match="padded"):
        prepared = toys.prepare({"x": x, "y": y, "subject_id": np.arange(40) // 4}, preset="tag")
    assert (prepared.loaded.states["task"]["labels"], set(prepared.train.lengths)) == (["0", "1"], {6})
    assert len({each.group for each in prepared.train.examples}) == 8
    for tags, advice in (([0, -100, 1], "needs a tag"), ([[0, 1], [1, 0]], "argmax")):
        with pytest.raises(HaltwiseError, match=advice):
            fitted(Tagging, [tags])


@pytest.mark.parametrize("name", ["eng.train", "tagged.tsv"])
def test_conll_is_read_under_its_other_names(tmp_path, name):
    (tmp_path / name).write_text("".join(f"Ada\tB-PER\nwrote\tO\n{n}\tO\n\n" for n in range(30)))
    assert toys.prepare(tmp_path / name, preset="tag").loaded.states["task"]["labels"] == ["B-PER", "O"]


@pytest.mark.parametrize(
    ("true", "given", "f1"),
    [
        ("B-X M-X E-X O S-Y", "B-X E-X O O S-Y", 0.5),
        ("B M E S B E", "B E S S B E", 4 / 7),
        ("B_X I_X B_Y", "B_X B_X B_Y", 0.4),
        ("S M M L", "S M L L", (1 + 2 / 3 + 2 / 3) / 3),  # Sizes, not spans.
    ],
)
def test_f1_counts_spans_in_every_scheme(true, given, f1):
    metrics = fitted(Tagging, [true]).metrics([{"labels": given.split()}], [true.split()])
    assert metrics["f1"] == pytest.approx(f1)


@pytest.mark.parametrize(
    ("task", "targets", "said"),
    [
        (Classification, ["1", "1.0", "0"], "'1' and '1.0' are one number"),
        (MultiLabel, ["07;a", "7"], "'07' and '7' are one number"),
        (Classification, ["True", "1", "0"], "'1' and 'True' are one number"),
        (Classification, ["0", "1", "2", "-1"], "'-1' is a class"),
        (MultiLabel, ["birds (gulls, terns)", "a,b"], "only a part of one"),
        (Classification, ["good", "Good."], "stay two classes"),
        (Classification, ["a", "b", "NaN"], "'NaN' is a class"),
        (Tagging, ["B-X I-X O PAD"], "'PAD' marks no span"),
    ],
)
def test_doubtful_labels_get_a_notice(task, targets, said):
    with pytest.warns(haltwise.Notice, match=said):
        fitted(task, targets)


def test_an_object_of_flags_is_never_a_class_and_a_bracketed_name_still_is():
    assert fitted(Classification, ['{"a": 1, "b": 0}', "{'a': False, 'b': True}"]).count('{"a": 0, "b": 1.0}') == {
        "b": 1
    }
    with pytest.raises(HaltwiseError, match="preset multilabel"):
        fitted(Classification, ['{"a": 1, "b": 1}', "c"])
    assert fitted(MultiLabel, ["[laughs]", "[sighs]"]).check("[laughs]", None) == ["[laughs]"]


@pytest.mark.parametrize("mark", " #/+,")
def test_labels_that_another_mark_joins_get_a_notice(mark):
    with pytest.warns(haltwise.Notice) as caught:
        fitted(MultiLabel, ["art;sport", f"art{mark}sport"])
    assert [str(each.message).endswith(f"task.separator={mark!r}.") for each in caught] == [True]


@pytest.mark.parametrize(
    ("labels", "known"),
    [
        (["bad", "good"], "'bad', 'good'"),
        (["ant", "bee", "cow", "dog", "grey Whale, devilfish"], "'grey Whale, devilfish', 'ant', 'bee' and 2 more"),
    ],
)
def test_an_unknown_class_is_answered_with_those_that_the_model_knows(labels, known):
    with pytest.raises(HaltwiseError, match=f"'whale' is not in the training split: the model knows {known}\\. "):
        fitted(Classification, labels).encode("whale", None)
