import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

import haltwise
import toys
from haltwise import HaltwiseError
from haltwise.cli import main
from networks import stopping_at

PARTS = {
    "picture": {"modality": {"shift": 0, "segment_px": 8}, "encoder": "image_patches"},
    "question": {"modality": {"drop_rate": 0, "split_rate": 0}},
}


def make_tokens():
    torch.manual_seed(0)
    plain = haltwise.Tokens.from_sequences(torch.randn(2, 7, 16), segment_size=2)
    is_padding = torch.tensor([[0, 0, 0, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0, 1]]).bool()
    return replace(plain, is_padding=is_padding, part=(torch.arange(7) >= 4).long().expand(2, 7))


def test_positions_count_within_a_part_and_not_between_parts():
    tokens, core = make_tokens(), haltwise.Core(haltwise.CoreOptions(dim=16, heads=2))
    rule = stopping_at(torch.tensor([[1, 4, 2, 3], [3, 0, 1, 0]]))
    expected = core(tokens, rule).values
    moved, stretched = (
        replace(tokens, positions=each)
        for each in (tokens.positions + 9 * tokens.part[..., None], tokens.positions * 2)
    )
    torch.testing.assert_close(core(moved, rule).values, expected)
    torch.testing.assert_close(core(tokens, rule, execution="masked").values, expected)
    assert not torch.allclose(core(stretched, rule).values, expected, atol=1e-3)
    one_part = core(replace(tokens, part=tokens.part * 0), rule).values
    torch.testing.assert_close(one_part, core(replace(tokens, part=None), rule).values)


@pytest.mark.slow
def test_a_picture_and_a_question_answer_what_neither_can_alone(tmp_path, capsys):
    data, out = toys.write_questions(tmp_path / "data", 400), tmp_path / "model"
    model = toys.train(data, out, {"parts": PARTS, "trainer.max_epochs": 14, "optimizer.matrix_lr": 0.01})
    assert haltwise.evaluate(out, data)["metrics"]["accuracy"] >= 0.95
    picture = Image.open(tmp_path / "data/0.png")
    asked = [{"picture": picture, "question": f"name the {side} half"} for side in ("left", "right")]
    together = model.predict([*asked, {**asked[0], "question": "what colour is the left half"}])
    assert {each.label for each in together[:2]} == {"red", "green"}
    assert together[0].score == pytest.approx(model.predict(asked[:1])[0].score, abs=1e-5)
    assert len(together[0].steps) == 4 + 4

    frame = haltwise.trace(model, data, details=False)
    first = frame[frame.example == 0]
    assert first[first.part == "picture"][["modality", "x1", "y1"]].values.tolist() == [
        ["image", x, y] for y in (4, 8) for x in (8, 16)
    ]
    assert first[first.part == "question"].text.tolist()[-1] == "half"
    assert first.segment.tolist() == list(range(len(first)))
    assert [each["name"] for each in haltwise.compare(out, tmp_path / "r.html", track=False)["sources"]] == [
        "model / picture",
        "model / question",
    ]

    assert main(["predict", str(out), "--from", str(data), "--json"]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[0])["input"]["picture"] == str(tmp_path / "data/0.png")
    given = json.dumps({"picture": str(tmp_path / "data/0.png"), "question": "name the left half"})
    assert main(["predict", str(out), given, "--explain", str(tmp_path / "why.html"), "--draw", str(tmp_path)]) == 0
    assert all(mark in (tmp_path / "why.html").read_text() for mark in ("data:image/jpeg", ">left<sub>"))
    with pytest.raises(HaltwiseError, match="input 0: this input has no 'question'"):
        model.predict([{"picture": picture}])


def test_parts_are_inferred_hinted_at_and_checked(tmp_path):
    data = toys.write_questions(tmp_path, 20)
    parts = toys.prepare(data, {"parts": ["Picture", "question"]}).loaded.config.parts
    assert {name: each.modality.name for name, each in parts.items()} == {"Picture": "image", "question": "text"}
    with pytest.warns(haltwise.Notice, match=r"parts=\[picture,question\]"):
        toys.prepare(data)
    with pytest.raises(HaltwiseError, match="Did you mean 'question'"):
        toys.prepare(data, {"parts": "picture,questoin"})
    with pytest.raises(HaltwiseError, match="takes no parts"):
        toys.prepare(data, {"parts": "picture,question"}, "tag")
    items = [{"a": text, "b": torch.randn(5), "label": label} for text, label in toys.texts(10)]
    assert toys.prepare(items, {"parts": "a,b"}).train[0].channels == (1,)
    with pytest.raises(HaltwiseError, match=r"fuse them with parts=\[a,b\]"):
        toys.prepare(items)
