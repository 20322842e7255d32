import json

import pytest

import toys
from haltwise import HaltwiseError
from haltwise.cli import main


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main([str(each) for each in arguments]) == status
        return capsys.readouterr()

    return run


@pytest.mark.slow
def test_train_eval_predict_and_bench(run, tmp_path, hasty):
    data, out = toys.write_csv(tmp_path / "a.csv", [("text", "label"), *toys.texts()]), tmp_path / "model"
    printed = run("train", "classify", "core.dim=32", "--data", data, "--out", out, "trainer.max_epochs=10", "--json")
    assert json.loads(printed.out)["validation"]["examples"] == 15
    assert "epoch" in printed.err

    report = json.loads(run("eval", out, "--data", data, "--steps", 2, "--json").out)
    assert (report["examples"], report["mean_steps"], report["max_steps"]) == (15, 2, 2)
    assert report["metrics"].keys() == {"accuracy", "loss"}
    assert "a token and" in run("eval", out, "--data", data).out

    lines = run("predict", out, "the spy", "--threshold", 1, "some kitten", "--json").out.splitlines()
    assert [json.loads(line) | {"score": 0} for line in lines] == [
        {"input": "the spy", "label": "007", "score": 0, "steps": [4, 4]},
        {"input": "some kitten", "label": "猫", "score": 0, "steps": [4, 4]},
    ]

    report = json.loads(run("bench", out, "--data", data, "--batch-size", 2, 8, "--json").out)
    assert len(report["rows"]) == 10
    assert {"name", "batch_size", "metrics", "mean_steps", "flops", "seconds"} <= report["rows"][0].keys()
    assert "At batch 32, ship" in run("bench", out, "--data", data).out


@pytest.mark.slow
def test_predict_from_a_table_without_labels(run, trained, tmp_path):
    clips = trained("audio").data.parent
    table = toys.write_csv(tmp_path / "a.csv", [("File",), (clips / "high1.wav",), (clips / "low1.wav",)])
    lines = run("predict", trained("audio").folder, "--from", table, "--json").out.splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["high", "low"]


@pytest.mark.slow
def test_users_text_stays_one_line_of_text(run, trained):
    (line,) = run("predict", trained("text").folder, "[red]spy\n\x1b[2J\tagent").out.splitlines()
    assert line.startswith("[red]spy\\n\\x1b[2J\\tagent\tlabel=")


@pytest.mark.slow
def test_a_notice_is_shown_once(run, trained):
    assert run("predict", trained("text").folder, "spy " * 600, "salt " * 600).err.count("notice: text longer") == 1


def test_plugins_list(run):
    assert ["encoder", "image_patches", "image", "haltwise"] in [
        line.split()[:4] for line in run("plugins", "list").out.splitlines()
    ]
    assert "segment_ms = 160 (" in run("plugins", "list", "--options").out


def test_a_broken_plugin_file_is_listed_beside_the_others(run, tmp_path):
    (file := tmp_path / "mine.py").write_text("import missing_library")
    listing = json.loads(run("plugins", "list", "--plugin", file, "--json").out)
    assert [(each["package"], "missing_library" in each["reason"]) for each in listing["broken"]] == [("mine.py", True)]
    assert "classification" in {each["name"] for each in listing["components"]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train classify --data absent.csv --out new", "absent.csv: no such file"),
        ("train classify --data . --out new core.dim", "not an override"),
        ("train classify --data . --out new --device abacus", "'abacus' cannot be used"),
        ("eval . --data .", "not a model folder"),
        ("predict .", "either inputs or --from"),
        ("plugins list --plugin absent.py", "absent.py: there is no such file"),
    ],
)
def test_a_mistake_gets_one_line_and_a_traceback_only_on_request(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    printed = run(*arguments.split(), status=1)
    assert (printed.out, printed.err.count("\n"), message in printed.err) == ("", 1, True)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(HaltwiseError):
        main([*arguments.split(), "--debug"])
