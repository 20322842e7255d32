import json
import math
import random
import shutil

import numpy as np
import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st

import haltwise
import toys
from haltwise.cli import main
from haltwise_generation.decoding import Decoding, draw
from haltwise_generation.passages import Passages
from haltwise_generation.task import Generation
from haltwise_generation.vocabulary import Vocabulary, learn

SMALL = toys.QUICK | {"core.max_steps": 2, "trainer.max_time": None}
REPLIES = {"007": "a spy", "NA": "=salt", "猫": "ねこ です"}
VERSE = "one fish, two fish.\nred cat; blue cat!\n"


@pytest.fixture(scope="module")
def writer(tmp_path_factory, home):
    folder = tmp_path_factory.mktemp("writer")
    rows = [(number, text, REPLIES[label]) for number, (text, label) in enumerate(toys.texts(60))]
    data = toys.write_csv(folder / "pairs.csv", [("id", "source", "target"), *rows])
    return haltwise.train("generate", data, folder / "model", overrides=SMALL | {"trainer.max_epochs": 12}), data


@pytest.fixture(scope="module")
def poet(tmp_path_factory, home):
    folder, generator = tmp_path_factory.mktemp("poet"), random.Random(0)
    (data := folder / "verse.txt").write_text("".join(f"{VERSE}{generator.randrange(10**4)}\n" for _ in range(150)))
    own = {"data.reader": "passages", "data.options.characters": 61, "task.reach": 24, "task.max_tokens": 16}
    own |= {"trace.examples": 1, "trace.curves": True, "halting.threshold": 0.8}
    return haltwise.train("generate", data, folder / "model", overrides=SMALL | own), data


@pytest.mark.slow
def test_a_table_of_pairs_is_learned_and_each_token_has_a_depth(writer):
    model, data = writer
    (result,) = model.predict(["the kitten 5"])
    assert (result.text, result.is_cut) == ("ねこ です", False)
    assert len(result.steps) == 3 + len(result.tokens) == 3 + 6
    metrics = haltwise.evaluate(model, data)["metrics"]
    assert min(metrics["exact_match"], metrics["chrf"]) > 0.8
    assert metrics["perplexity"] == pytest.approx(math.exp(metrics["loss"]))


@pytest.mark.slow
def test_answers_do_not_depend_on_the_batch_and_a_limit_is_reported(writer):
    (model, data), inputs = writer, [text for text, _ in toys.texts(3, seed=5)]
    assert model.predict(inputs, threshold=0.5) == model.predict(inputs, threshold=0.5, batch_size=1)
    (cut,) = haltwise.load(data.with_name("model"), overrides={"task.max_tokens": 2}).predict(["the kitten 5"])
    assert (cut.text, cut.is_cut) == ("ねこ", True)


@pytest.mark.slow
def test_the_prefix_may_be_an_image(tmp_path):
    generator, captions = np.random.default_rng(0), {"red": "a red one", "green": "green"}
    rows = [(f"{number}.png", captions[label], label) for number, label in enumerate(["red", "green"] * 40)]
    for file, _, label in rows:
        toys.picture(label, generator).save(tmp_path / file)
    data = toys.write_csv(tmp_path / "captions.csv", [("image", "caption"), *(row[:2] for row in rows)])
    model = haltwise.train(
        "generate", data, tmp_path / "model", overrides=SMALL | {"trainer.max_epochs": 10, "encoder.width": 16}
    )
    assert [each.text for each in model.predict([tmp_path / "0.png", tmp_path / "1.png"])] == ["a red one", "green"]


@pytest.mark.slow
def test_plain_text_makes_a_language_model_that_continues_a_prompt(poet):
    model, data = poet
    greedy = haltwise.load(data.with_name("model"), overrides={"task.temperature": 0})
    assert greedy.predict(["one fish, two fish.\nred"])[0].text == " cat; blue cat!\n"
    metrics = haltwise.evaluate(model, data)["metrics"]
    floor = math.log(10**4) / (len(VERSE) + 5)  # No model can guess the numbers, unless it sees the future.
    assert 0.8 * floor < metrics["nats_per_character"] == pytest.approx(metrics["loss"])
    assert metrics["loss"] < 1  # Counting characters gives 3.


@pytest.mark.slow
def test_calibration_leaves_a_texts_test_split_alone(poet, tmp_path):
    model, data = poet
    report = haltwise.calibrate(shutil.copytree(data.with_name("model"), tmp_path / "copy"), data, mean_steps=1.5)
    assert report["examples"] == haltwise.evaluate(model, data, split="validation")["examples"]


@pytest.mark.slow
def test_seeded_draws_repeat_in_any_batch_and_others_differ(poet):
    def written(prompts, **options):
        overrides = {"task.temperature": 3} | {f"task.{name}": value for name, value in options.items()}
        return haltwise.load(poet[1].with_name("model"), overrides=overrides).predict(prompts)[0].text

    assert written([""], seed=1) == written(["", "red"], seed=1) != written([""], seed=2)
    assert written([""]) != written([""])
    assert written([""], top_k=1) == written([""], temperature=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["writer", "poet"])
def test_every_command_works_on_a_model_that_writes(kind, request, tmp_path, capsys, hasty):
    model, data = request.getfixturevalue(kind)
    folder, trace = str(data.with_name("model")), str(tmp_path / "trace.csv")
    assert main(["predict", folder, "the spy", "--explain", str(tmp_path / "why.html"), "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)) >= {"input", "text", "steps"}
    assert main(["trace", folder, "--data", str(data), "--out", trace]) == 0
    assert main(["compare", trace, folder, "--out", str(tmp_path / "report.html"), "--no-track"]) == 0
    assert main(["bench", folder, "--data", str(data), "--batch-size", "8"]) == 0
    steps = haltwise.trace(model, data, details=False)
    assert np.average(steps["steps"], weights=steps["tokens"]) == pytest.approx(
        haltwise.evaluate(model, data)["mean_steps"]
    )


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.1, 0.6, 0.3]),
        ({"temperature": 0.5}, [1 / 46, 36 / 46, 9 / 46]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3]),
        ({"top_p": 0.5}, [0, 1, 0]),
        ({"top_p": 0.7}, [0, 2 / 3, 1 / 3]),
    ],
)
def test_draws_follow_the_distribution(options, shares):
    logits, dice = torch.tensor([0.1, 0.6, 0.3]).log().expand(1000, 3), (np.arange(1000) + 0.5) / 1000
    drawn = draw(logits, dice.tolist(), Decoding(**{"temperature": 1, **options}))
    assert (drawn.bincount(minlength=3) / 1000).tolist() == pytest.approx(shares, abs=0.002)


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_scores_and_their_resampling_are_sacrebleus(metric):
    texts = ["the cat sat on the mat", "it is raining hard today", "no"]
    targets = ["the cat sat on a mat", "it is raining hard today", "yes indeed"]
    task, answers = Generation(Generation.Options(metric=metric)), [{"text": each} for each in texts]
    task.restore(task.fit([haltwise.Example("", each, "") for each in targets]))
    theirs = getattr(sacrebleu, f"corpus_{metric}")
    assert task.metrics(answers, targets)[metric] == pytest.approx(theirs(texts, [targets]).score / 100)
    assert task.metrics(answers, targets)["exact_match"] == 1 / 3
    drawn = theirs([texts[0], texts[0], texts[2]], [[targets[0], targets[0], targets[2]]])
    assert task.resampler(answers, targets)([0, 0, 2]) == pytest.approx(drawn.score / 100)


@given(st.lists(st.text(min_size=1), min_size=1, max_size=5), st.sampled_from([0, 20]))
def test_any_text_comes_back_from_its_tokens(texts, subwords):
    vocabulary = Vocabulary(json.loads(json.dumps(learn(texts * 2, subwords))))
    assert ["".join(vocabulary.spell(vocabulary.encode(each))) for each in texts] == texts


@given(text=st.text("ab é猫", min_size=40).map(lambda each: each.replace("  ", " x")), size=st.integers(2, 7))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_passages_hold_the_whole_text_and_its_end_is_the_test(tmp_path_factory, encoding, text, size):
    (file := tmp_path_factory.getbasetemp() / "book.txt").write_text(text := f"{text}.", encoding)
    request = haltwise.ReadRequest(
        suffixes=frozenset(), is_inline=True, input_columns=(), target_columns=(), excerpt_columns=()
    )
    examples = list(Passages(Passages.Options(characters=size)).read(file, request))
    assert "".join(each.target for each in examples) == text
    splits = [each.split for each in examples]
    assert splits == sorted(splits, key=["train", "validation", "test"].index)
    assert len(set(splits)) == 3


@pytest.mark.parametrize(
    ("pairs", "overrides", "message"),
    [
        ([(f"a {n}", "b" * 2001) for n in range(20)], {}, "over the limit of 2,000 tokens"),
        (toys.texts(), {"task": "language_model"}, "language_model"),
    ],
)
def test_mistakes_are_named(pairs, overrides, message):
    with pytest.raises(haltwise.HaltwiseError, match=message):
        toys.prepare(pairs, overrides, "generate")


@pytest.mark.parametrize(
    "text", ["今天天气很好我们去公园", "きょうはいいてんきですね", "วันนี้อากาศดีมาก", "a fine day for it"]
)
def test_bleu_is_whole_for_a_perfect_answer_and_partial_for_a_near_one_in_any_script(text):
    task = Generation(Generation.Options(metric="bleu"))
    task.restore(task.fit([haltwise.Example(None, text, "here")]))
    assert task.metrics([{"text": text}], [text])["bleu"] == pytest.approx(1)
    assert 0.4 < task.resampler([{"text": text[:-1]}], [text])([0]) < 1
