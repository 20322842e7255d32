import ast
import json
import subprocess
import sys

import numpy as np
import pytest

import haltwise
import toys
from haltwise import HaltwiseError, Notice
from haltwise.extension.listing import list_plugins
from haltwise.extension.registry import Registry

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
    ],
)
def test_a_broken_plugin_is_listed_and_harms_no_other(install, name, source, reason):
    install(name, source)
    with pytest.warns(Notice, match=f"{name}.*broken"):
        listing = list_plugins([], with_options=False)
    (broken,) = listing["broken"]
    assert (broken["package"], reason in broken["reason"]) == (name, True)
    assert {each["package"] for each in listing["components"]} == {"haltwise"}


def test_a_modality_that_does_not_load_leaves_the_others_working(install):
    install("lazy", hook("register_modalities", "register('smell', 'absent_module:Smell')"))
    with pytest.warns(Notice, match="'smell'.*absent_module"):
        assert toys.prepare(toys.texts()).bundle.config.modality.name == "text"


def test_a_duplicate_name_reports_both_owners(install):
    install("rival", hook("register_encoders", "register('image_conv', 'x:Y')"))
    with pytest.raises(HaltwiseError, match="both plugin 'image' of haltwise and plugin 'rival' of rival"):
        Registry().find("encoder", "image_conv")


def test_a_class_of_the_wrong_kind_is_named(install):
    install("muddled", hook("register_tasks", "register('muddle', dict)"))
    with pytest.raises(HaltwiseError, match=r"subclass of haltwise\.Task"):
        Registry().find("task", "muddle").load()


def test_every_built_in_loads_and_describes_its_options():
    listing = list_plugins([], with_options=True)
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
    assert sorted(" ".join(haltwise._HOMES.values()).split()) == sorted(haltwise.__all__)


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["plugins", "list"]])
def test_help_and_listing_import_nothing_heavy(arguments):
    program = (
        f"import sys, haltwise.cli\ntry: haltwise.cli.main({arguments})\nfinally: print(json.dumps([*sys.modules]))"
    )
    output = subprocess.run([sys.executable, "-c", f"import json\n{program}"], capture_output=True, check=True).stdout
    assert not {"torch", "numpy", "pydantic", "mlflow"} & set(json.loads(output.splitlines()[-1]))
