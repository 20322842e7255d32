import ast
import json
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

import haltwise
import toys
from haltwise import HaltwiseError, Notice
from haltwise.cli import main
from haltwise.registry.registry import Registry

OBJECTIVE = """
class LastStep(haltwise.Objective):
    trains_gate = False

    def losses(self, network, tokens, targets, progress):
        readout = network.core(tokens)
        return haltwise.Losses(network.head.loss(network.head(readout), targets).mean(), torch.zeros(()), readout)

@haltwise.hookimpl
def register_objectives(register):
    register("last_step", LastStep)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays a package out as pip would, with one entry point."""

    def install(name, source):
        (tmp_path / f"{name}.py").write_text(f"import haltwise\n{source}")
        info = tmp_path / f"{name}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[haltwise]\n{name} = {name}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def hook(name, body):
    return f"@haltwise.hookimpl\ndef {name}(register):\n    {body}\n"


@pytest.mark.slow
def test_the_manuals_lone_file_adds_a_modality_and_an_objective(tmp_path):
    (plugin := tmp_path / "series.py").write_text(toys.blocks("docs/plugins.md", "python")[0] + OBJECTIVE)
    generator = np.random.default_rng(0)
    for label, shift in (("up", 1), ("down", -1)):
        (tmp_path / "data" / label).mkdir(parents=True)
        for index in range(20):
            np.save(tmp_path / "data" / label / f"{index}.npy", generator.normal(shift, size=(5 + index, 3)))
    overrides = {"encoder.channels": 3, "halting.objective": "last_step", "data.workers": 1}
    toys.train(tmp_path / "data", tmp_path / "model", overrides, plugins=[plugin])
    (result,) = haltwise.load(tmp_path / "model", plugins=[plugin]).predict([tmp_path / "data/up/14.npy"])
    assert (result.label, result.steps) == ("up", [3, 3, 3])
    with pytest.raises(HaltwiseError, match=r"needs the modality 'series'.*--plugin series\.py"):
        haltwise.load(tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "source", "reason"),
    [
        ("fails_on_import", "import missing_library", "missing_library"),
        ("fails_in_hook", hook("register_tasks", "register('half', 'x:Y'); 1 / 0"), "division by zero"),
        ("misspells_hook", hook("register_task", "pass"), "register_task"),
        ("forgets_the_mark", "def register_tasks(register): pass", "@haltwise.hookimpl"),
        ("swaps_arguments", hook("register_tasks", "register(dict, 'name')"), "register(name, target)"),
        ("exits", "raise SystemExit(3)", "SystemExit"),
    ],
)
def test_a_broken_plugin_is_listed_and_harms_no_other(install, capsys, name, source, reason):
    install(name, source)
    assert main(["plugins", "list", "--json"]) == 0
    printed = capsys.readouterr()
    assert re.search(f"notice: .*{name}.*broken", printed.err)
    listing = json.loads(printed.out)
    (broken,) = listing["broken"]
    assert (broken["package"], reason in broken["reason"]) == (name, True)
    assert {each["package"] for each in listing["components"]} == {"haltwise"}


def test_a_modality_that_does_not_load_leaves_the_others_working(install):
    install("lazy", hook("register_modalities", "register('smell', 'absent_module:Smell')"))
    with pytest.warns(Notice, match="'smell'.*absent_module"):
        assert toys.prepare(toys.texts()).loaded.config.modality.name == "text"


def test_a_duplicate_name_reports_both_owners(install):
    install("rival", hook("register_encoders", "register('image_conv', 'x:Y')"))
    with pytest.raises(HaltwiseError, match="both plugin 'image' of haltwise and plugin 'rival' of rival"):
        Registry().find("encoder", "image_conv")


def test_a_class_of_the_wrong_kind_is_named(install):
    install("muddled", hook("register_tasks", "register('muddle', dict)"))
    with pytest.raises(HaltwiseError, match=r"subclass of haltwise\.Task"):
        Registry().find("task", "muddle").load()


def names(*plugins):
    return {entry.name for entry in Registry(plugins).entries}


def test_plugins_are_switched_off_by_name_without_being_imported(install, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "rival", raising=False)
    install("rival", hook("register_encoders", "register('image_conv', 'x:Y')"))
    install("wanted", hook("register_encoders", "register('extra', 'x:Y')"))
    assert Registry(["no:rival"]).find("encoder", "image_conv").plugin.name == "image"
    assert "rival" not in sys.modules
    assert main(["plugins", "list", "--disable-plugin", "audio", "--kind", "modality"]) == 0
    assert [line.split()[:3] for line in capsys.readouterr().out.splitlines()[1:]] == [
        *(["modality", name, name] for name in ("array", "image")),
        *(["modality", *each] for each in (("prompt", "generation"), ("symbols", "probes"), ("text", "text"))),
        ["modality", "video", "video"],
        ["switched", "off:", "audio"],
    ]
    with pytest.raises(HaltwiseError, match=r"no plugin 'rivl' to switch off\. Did you mean 'rival'"):
        Registry(["no:rivl"])
    monkeypatch.setenv("HALTWISE_PLUGINS", "Wanted")
    assert [plugin.name for plugin in Registry().switched_off] == ["rival"]
    monkeypatch.setenv("HALTWISE_PLUGINS", "")
    monkeypatch.setenv("HALTWISE_DISABLE_PLUGINS", "asr, audio")
    assert names() & {"extra", "text", "audio", "transcription"} == {"text"}


def test_a_model_says_why_its_plugin_is_missing(trained, tmp_path):
    folder = shutil.copytree(trained("text").folder, tmp_path / "model")
    with pytest.raises(HaltwiseError, match=r"needs the modality 'text'.*'text' of haltwise is switched off"):
        haltwise.load(folder, plugins=["no:text"])
    description = json.loads((folder / "model.json").read_text())
    description["plugins"].append({"kind": "block", "name": "gru", "package": "haltwise-gru", "version": "2.1"})
    (folder / "model.json").write_text(json.dumps(description))
    with pytest.raises(HaltwiseError, match=r"needs the block 'gru'.*Install haltwise-gru.*2\.1"):
        haltwise.load(folder)


def test_a_config_can_require_a_plugin(install):
    install("haltwise_extra", hook("register_encoders", "register('extra', 'x:Y')"))
    assert toys.prepare(toys.texts(), {"requires": "haltwise-extra>=1"}).loaded.config.requires == (
        "haltwise-extra>=1",
    )
    for requirement, cause in (
        ("haltwise-extra>=2", "1.0 is installed"),
        ("absent", "Install it"),
        ("a b", "write a name"),
    ):
        with pytest.raises(HaltwiseError, match=cause):
            toys.prepare(toys.texts(), {"requires": [requirement]})


def test_registering_again_replaces_a_class_or_an_edited_file(tmp_path):
    def define():
        class DNAReads(haltwise.Modality):
            def read(self, source): ...

        return DNAReads

    haltwise.register(define())
    haltwise.register(latest := define())
    haltwise.register("genes", other := define())
    assert (Registry().find("modality", "dna_reads").load(), Registry().find("modality", "genes").load()) == (
        latest,
        other,
    )
    for name in ("one", "two"):
        (tmp_path / "mine.py").write_text("import haltwise\n" + hook("register_tasks", f"register('{name}', 'x:Y')"))
        haltwise.register(tmp_path / "mine.py")
    assert names() & {"one", "two"} == {"two"}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "no such file"),
        ("x = 1", "registers nothing"),
        ("\n1 / 0", r"ZeroDivisionError.*mine\.py:2"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_file_that_is_asked_for_must_load(tmp_path, source, cause):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(HaltwiseError, match=cause):
        haltwise.register(tmp_path / "mine.py")


def test_a_file_takes_the_place_of_its_installed_copy(install, tmp_path):
    install("twice", hook("register_tasks", "register('mine', 'x:Y')"))
    assert Registry([tmp_path / "twice.py"]).find("task", "mine").plugin.origin == "file"


@pytest.mark.slow
def test_a_lone_files_class_unpickles_in_a_fresh_process(tmp_path):
    (plugin := tmp_path / "lone.py").write_text(
        "import haltwise\nclass A: x = 7\n" + hook("register_tasks", "register('a', A)")
    )
    pickled = pickle.dumps(Registry([plugin]).find("task", "a").target())
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).x)"
    assert subprocess.run([sys.executable, "-c", program], input=pickled, capture_output=True).stdout.strip() == b"7"


def test_a_plugins_own_exception_names_the_input_and_the_line(tmp_path, capsys):
    source = toys.blocks("docs/plugins.md", "python")[0].replace("haltwise.read_array", "__import__('numpy').load")
    (plugin := tmp_path / "series.py").write_text(source)
    for index in range(20):
        (tmp_path / "data" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / "data" / str(index % 2) / f"{index}.npy", np.full((9, 3), index))
    command = ["data", "check", "classify", "--plugin", str(plugin), "--data", str(tmp_path / "data")]
    assert main(command) == 1
    assert re.search(r"shape \(9, 3\).*encoder.channels=12", capsys.readouterr().err)
    (tmp_path / "data/1/13.npy").write_text("not an array")
    assert main([*command, "encoder.channels=3"]) == 1
    assert re.search(r"13\.npy, at .*series\.py:\d+", capsys.readouterr().err)


def test_an_encoder_of_another_modality_is_refused():
    with pytest.raises(
        HaltwiseError, match="'image_conv' is for the modality 'image', but this data is read as 'text'"
    ):
        toys.prepare(toys.texts(), {"encoder": "image_conv"})


def test_every_built_in_loads_and_describes_its_options(capsys):
    assert main(["plugins", "list", "--options", "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert listing["broken"] == []
    assert {"text", "image", "audio", "classification", "supervised", "fixed"} <= {
        each["name"] for each in listing["components"]
    }
    assert all(option["description"] for each in listing["components"] for option in each["options"])


def test_built_ins_use_only_the_public_api():
    files = [*toys.ROOT.glob("plugins/**/*.py"), *toys.ROOT.glob("tasks/**/*.py")]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    used = {each.attr for each in nodes if isinstance(each, ast.Attribute) and ast.unparse(each.value) == "haltwise"}
    assert "Modality" in used
    assert used <= set(haltwise.__all__)


def test_every_public_name_resolves():
    assert all(getattr(haltwise, name) is not None for name in haltwise.__all__)
    for_type_checkers = ast.parse((toys.ROOT / "core/haltwise/__init__.pyi").read_text()).body[-1].value
    assert sorted(ast.literal_eval(for_type_checkers)) == sorted(haltwise.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["plugins", "list"]])
def test_help_and_listing_import_nothing_heavy(arguments):
    program = (
        f"import sys, haltwise.cli\ntry: haltwise.cli.main({arguments})\nfinally: print(json.dumps([*sys.modules]))"
    )
    output = subprocess.run([sys.executable, "-c", f"import json\n{program}"], capture_output=True, check=True).stdout
    assert not {"torch", "numpy", "pydantic", "mlflow"} & set(json.loads(output.splitlines()[-1]))
