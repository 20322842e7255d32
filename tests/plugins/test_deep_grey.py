"""Thermal, medical and microscope images keep their levels, under the scale that training fitted."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
from components import built_in

pytestmark = pytest.mark.filterwarnings("error::haltwise.errors.Notice")

Image = built_in("modalities", "image")
RAMP = np.arange(1024).reshape(32, 32)


def fitted(sources, **options):
    """Restored in a fresh object, as loading does."""
    state = json.loads(json.dumps(Image(Image.Options(**options)).fit(sources)))
    (modality := Image(Image.Options(**options))).restore(state)
    return modality


def seen(modality, source):
    return modality.read(source).values[..., 0].numpy()


@settings(max_examples=40)
@given(
    st.sampled_from(["uint16.png", "uint16.tif", "uint16.pgm", "int32.tif", "float32.tif", "uint16", "int16", "float"]),
    st.integers(0, 20_000),
    st.integers(1, 4),
)
def test_every_level_arrives_on_one_scale(tmp_path_factory, kind, black, gain):
    dtype, _, suffix = kind.partition(".")
    black -= 1024 * (dtype != "uint16")
    sources = [(black + gain * ramp).astype(dtype) for ramp in (RAMP, RAMP // 2)]
    for index, pixels in enumerate(sources if suffix else ()):
        sources[index] = tmp_path_factory.getbasetemp() / f"deep{index}.{suffix}"
        PIL.Image.fromarray(pixels).save(sources[index])
    modality = fitted(sources)
    np.testing.assert_allclose(seen(modality, sources[0]), RAMP * 255 / 1023, atol=1e-3)
    np.testing.assert_allclose(seen(modality, modality.decode(sources[1])), RAMP // 2 * 255 / 1023, atol=1e-3)


def test_a_hot_pixel_costs_no_levels_and_augmentation_leaves_the_sample_alone():
    pixels = np.where(RAMP == 1023, 65_535, RAMP % 200).astype(np.uint16)
    modality = fitted([pixels], zoom=0.3, colour=0.3, erase=0.5)
    sample = modality.read(pixels)
    assert len(sample.values.unique()) == 201
    only_colour = fitted([pixels], shift=0, colour=0.3)
    assert modality.augment(sample).values.shape == only_colour.augment(sample).values.shape == (32, 32, 1)
    assert torch.equal(sample.values, modality.read(pixels).values)


def test_inputs_that_do_not_fit_the_scale_are_named():
    modality = fitted([RAMP.astype(np.uint16)])
    assert seen(modality, np.full((9, 9), 2046, np.uint16)).max() == 510
    for source, level, cause in [
        (np.full((9, 9), 60_000, np.uint16), 765, "0 to 1023, were clipped"),
        (np.full((9, 9), np.nan), 0, "no value"),
        (np.full((9, 9), 7, np.uint8), 7, "8-bit"),
    ]:
        with pytest.warns(haltwise.Notice, match=cause):
            assert (seen(modality, source) == level).all()


def test_a_model_with_no_scale_reads_as_a_viewer_does_until_it_is_given_one():
    deep = (RAMP * 64).astype(np.uint16)
    for sources in ([RAMP.astype(np.uint8)], [RAMP.astype(np.uint8), deep], [RAMP / 1023]):
        assert np.array_equal(seen(fitted(sources), deep), (deep / 257).round())
    (modality := Image(Image.Options(levels=(0, 255)))).restore(Image(Image.Options()).fit([RAMP.astype(np.uint8)]))
    np.testing.assert_allclose(seen(modality, (RAMP % 256).astype(np.uint16)), RAMP % 256, atol=1e-3)


def test_one_corrupt_file_among_deep_ones_is_the_only_problem(tmp_path):
    for index in range(12):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        PIL.Image.fromarray((20 + index + RAMP / 100).astype(np.float32)).save(folder / f"{index}.tif")
    (tmp_path / "a/0.tif").write_bytes(b"broken")
    (problem,) = haltwise.check_data("classify", tmp_path)["problems"]
    assert problem["where"].endswith("0.tif")
