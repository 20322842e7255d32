"""The untuned preset, briefly, on real files as they lie. Chance is 0.1, 0.013 and 0.2."""

import pytest

import haltwise


@pytest.mark.parametrize(
    ("name", "epochs", "examples", "floor"),
    [("fsdd", 2, 300, 0.8), ("banking77", 1, 3080, 0.6), ("flowers", 2, 800, 0.4)],
)
def test_classify_learns(real_data, tmp_path, name, epochs, examples, floor, hasty):
    model = haltwise.train(
        "classify", real_data / name, tmp_path, overrides={"trainer.max_epochs": epochs, "trace.curves": False}
    )
    report = haltwise.evaluate(model, real_data / name)
    assert report["examples"] == examples
    assert report["metrics"]["accuracy"] > floor


@pytest.mark.parametrize(
    ("preset", "name", "splits", "notices"),
    [
        ("detect", "bccd", [205, 87, 72], ["<truncated> (1,131)", *["a box with no area was dropped"] * 2]),
        ("tinyshakespeare", "tinyshakespeare", [3813, 109, 436], []),
        ("transcribe", "an4", [948, 130], []),
        ("transcribe", "librispeech", [876, 100], []),
    ],
)
def test_speech_boxes_and_plain_text_are_read_as_they_lie(real_data, preset, name, splits, notices):
    report = haltwise.check_data(preset, real_data / name)
    train, validation, test = report["splits"].values()
    assert ([train, validation, test] if len(splits) == 3 else [train + validation, test]) == splits
    assert [each["cause"].rpartition(": ")[2].rstrip(".") for each in report["problems"]] == notices
