import pytest

import toys
from haltwise import HaltwiseError, Task
from haltwise.config.layers import presets, read_layers
from haltwise.inference.assembly import build, configure
from haltwise.registry.registry import Registry


def test_later_layers_win_even_over_a_modalitys_defaults(tmp_path):
    (file := tmp_path / "mine.yaml").write_text("extends: classify\ncore.dim: 48\noptimizer: {lr: 1e-4}\n")
    config = read_layers(file, ["seed=7", "optimizer.lr=5e-4"]).resolve("image")
    assert (config.core.dim, config.core.rotary, config.seed, config.optimizer.lr) == (48, False, 7, 5e-4)


def test_another_plugin_does_not_inherit_the_options_of_the_first():
    config = read_layers("fashion-mnist", ["encoder.patch_px=7", "encoder=image_patches"]).resolve()
    assert config.encoder.options == {"patch_px": 7}


@pytest.mark.parametrize(
    ("time", "seconds"), [("90", 90), ("2m", 120), ("1.5h", 5400), ("00:01:00:30", 3630), ("{minutes: 3}", 180)]
)
def test_times(time, seconds):
    assert read_layers("classify", [f"trainer.max_time={time}"]).resolve().trainer.max_time == seconds


@pytest.mark.parametrize("name", [each for each in presets() if not each.startswith("probe")])
def test_every_preset_is_valid(name):
    registry = Registry()
    for layers in read_layers(name).streams().values():
        for modality in filter(None, [layers.resolve().modality.name, *layers.layers[0].get("by_modality", ())]):
            config = layers.resolve(modality)
            assert isinstance(build(registry, "task", config.task), Task)
            encoder = config.encoder.name or build(registry, "modality", config.modality).default_encoder
            configure(registry, "encoder", config.encoder.model_copy(update={"name": encoder}))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("core.max_step", 3, "unknown config key 'core.max_step'. Did you mean 'max_steps'"),
        ("haltng.weight", 1, "unknown config key 'haltng'. Did you mean 'halting'"),
        ("modality.lowercas", True, "unknown config key 'modality.lowercas'. Did you mean 'lowercase'"),
        ("halting.options.warm", 1, "unknown config key 'halting.options.warm'"),
        ("encoder", "text_embeding", "unknown encoder 'text_embeding'. Did you mean 'text_embedding'"),
        ("halting.objective", "supervized", "Did you mean 'supervised'"),
        ("halting.threshold", 1.5, "halting.threshold is 1.5: it must be less than or equal to 1"),
        ("halting.weight", float("nan"), "halting.weight is nan"),
        (
            "modality.segment",
            "line",
            "modality.segment is 'line': it must be 'word', 'spaced', 'sentence' or 'input', or it must be",
        ),
        ("core.dim", 30, "core.dim is 30; it must be a multiple of 8"),
        ("core.dim", "wide", "core.dim is 'wide'"),
        ("core.min_steps", 9, "core.min_steps is 9, above core.max_steps"),
        ("trainer.max_time", "soon", "trainer.max_time is 'soon': write a time as"),
    ],
)
def test_mistakes_are_named(key, value, message):
    with pytest.raises(HaltwiseError, match=message):
        toys.prepare(toys.texts(), {key: value})


@pytest.mark.parametrize(
    ("content", "message"),
    [("seed: 1\ncore: [dim\n", r"bad.yaml:3"), ("- a\n", "key: value"), ("extends: bad.yaml\n", "extends itself")],
)
def test_bad_files_are_named(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_text(content)
    with pytest.raises(HaltwiseError, match=message):
        read_layers(tmp_path / "bad.yaml")


def test_an_unknown_preset_lists_the_presets():
    with pytest.raises(HaltwiseError, match=r"Did you mean 'classify'\? Presets: an4, an4-whisper, answer"):
        read_layers("clasify")
