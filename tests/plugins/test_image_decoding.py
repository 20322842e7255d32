import struct
import zlib

import av
import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ExifTags, Image

from haltwise import HaltwiseError, Notice
from haltwise_runtime.preprocessing.pictures import IMAGE_SUFFIXES, open_image

PIXELS = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
# How a camera stores an upright picture under each EXIF orientation.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.transpose(1, 0, 2),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].transpose(1, 0, 2),
    8: np.rot90(PIXELS, -1),
}


def assert_shows(source, expected, tolerance=0):
    image = open_image(source)
    assert image.mode == ("L" if np.ndim(expected) == 2 else "RGB")
    assert np.shape(image) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(image, dtype=int), expected, atol=tolerance)
    assert open_image(image) is image


def assert_file_shows(path, expected, tolerance=0):
    assert_shows(str(path), expected, tolerance)
    with Image.open(path) as image:
        assert_shows(image, expected, tolerance)
        assert_shows(image, expected, tolerance)  # The first call left the caller's image as it was.


def row_of(mode, colours):
    image = Image.new(mode, (len(colours), 1))
    for x, colour in enumerate(colours):
        image.putpixel((x, 0), colour)
    return image


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(STORED[orientation]).save(path := tmp_path / f"photo{suffix}", exif=exif, lossless=True)
    assert_file_shows(path, PIXELS)


def test_damaged_exif_is_ignored(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "photo.png", exif=b"Exif\0\0nonsense")
    assert_file_shows(path, PIXELS)


@pytest.mark.parametrize("suffix", [each for each in IMAGE_SUFFIXES if not each.startswith(".h")])
def test_every_suffix_opens(tmp_path, suffix):
    Image.new("RGB", (8, 8), (200, 100, 50)).save(path := tmp_path / f"flat{suffix.upper()}")
    assert_file_shows(path, np.full((8, 8, 3), (200, 100, 50)), tolerance=3)


@pytest.mark.parametrize(
    ("name", "mode", "colours", "options", "expected"),
    [
        ("a.png", "1", [0, 1], {}, [0, 255]),
        ("a.png", "L", [7, 9], {"transparency": 9}, [7, 255]),
        ("a.png", "LA", [(0, 0), (0, 51), (9, 255)], {}, [255, 204, 9]),
        ("a.png", "RGBA", [(0, 0, 0, 0), (255, 0, 0, 51)], {}, [(255, 255, 255), (255, 204, 204)]),
        ("a.png", "RGB", [(1, 2, 3), (4, 5, 6)], {"transparency": (1, 2, 3)}, [(255, 255, 255), (4, 5, 6)]),
        ("a.png", "P", [(9, 8, 7), (1, 2, 3)], {}, [(9, 8, 7), (1, 2, 3)]),
        ("a.png", "P", [(9, 8, 7), (1, 2, 3)], {"transparency": 0}, [(255, 255, 255), (1, 2, 3)]),
        ("a.jpg", "CMYK", [(0, 255, 255, 0)], {}, [(255, 0, 0)]),
        ("a.png", "I;16", [0, 32_896, 65_535], {}, [0, 128, 255]),
        ("a.png", "I;16", [0, 32_896], {"transparency": 0}, [255, 128]),
        ("a.tif", "I;16B", [0, 32_768, 65_535], {}, [0, 128, 255]),
        ("a.pgm", "I;16", [0, 32_896, 65_535], {}, [0, 128, 255]),
        ("a.tif", "F", [0.0, 0.2, 1.0], {}, [0, 51, 255]),
    ],
)
def test_modes_load_as_a_viewer_shows_them(tmp_path, name, mode, colours, options, expected):
    row_of(mode, colours).save(tmp_path / name, **options)
    assert_file_shows(tmp_path / name, [expected])


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(arrays(np.uint8, st.tuples(st.integers(5, 7), st.integers(5, 7), st.just(3))))
def test_arrays_round_trip_in_every_layout_and_type(pixels):
    for scaled in (pixels, pixels.astype(np.uint16) * 257, pixels / 255, (pixels / 255).astype(np.float16)):
        assert_shows(scaled, pixels)
        assert_shows(scaled.transpose(2, 0, 1), pixels)
        for grey in (scaled[:, :, 0], scaled[:, :, :1], scaled[None, :, :, 0]):
            assert_shows(grey, pixels[:, :, 0])


def test_an_ambiguous_shape_follows_the_convention_of_its_library():
    import torch

    square = PIXELS[:3, :3].copy()
    assert_shows(square, square)
    assert_shows(torch.from_numpy(square), square.transpose(1, 2, 0))
    assert_shows(torch.ones(3, 5, 7, dtype=torch.bfloat16, requires_grad=True), np.full((5, 7, 3), 255))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.full((5, 5), 255.0), "0..1.*255"),
        (np.full((5, 5), -0.5), "0..1.*-0.5"),
        (np.full((5, 5), np.nan), "0..1.*nan"),
        (np.zeros((5, 5), np.int64), "int64"),
        (np.zeros((2, 3, 5, 5), np.uint8), r"\(2, 3, 5, 5\) is not one image"),
        (np.zeros((0, 5), np.uint8), "no pixels"),
        (None, "NoneType"),
    ],
)
def test_what_is_no_picture_is_refused(source, message):
    with pytest.raises(HaltwiseError, match=message):
        open_image(source)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".bmp", ".gif", ".tif"])
def test_missing_corrupt_and_truncated_files_are_named(tmp_path, suffix):
    path = tmp_path / f"bad{suffix}"
    with pytest.raises(HaltwiseError, match=f"bad{suffix}: no such"):
        open_image(path)
    Image.fromarray(PIXELS).resize((90, 90)).save(path)
    whole = path.read_bytes()
    for content in (whole[: len(whole) * 3 // 4], whole[:20], b"<html>", b""):
        path.write_bytes(content)
        with pytest.raises(HaltwiseError, match=f"bad{suffix}: "):
            open_image(path)


@pytest.mark.parametrize("side", [9_000, 50_000])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, side):
    Image.new("L", (1, 1)).save(path := tmp_path / "huge.png")
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(HaltwiseError, match=r"huge\.png: .*over the limit"):
        open_image(path)


@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_heic_is_read_upright_by_its_content_and_refused_when_cut(tmp_path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    stored = STORED[orientation].repeat(16, axis=0).repeat(16, axis=1)
    photo = pillow_heif.from_bytes("RGB", stored.shape[1::-1], stored.tobytes())
    photo.save(path := tmp_path / "blob", exif=exif.tobytes(), quality=-1, chroma=444)
    assert_shows(path, PIXELS.repeat(16, axis=0).repeat(16, axis=1), tolerance=3)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(HaltwiseError, match="blob: "):
        open_image(path)


@pytest.mark.parametrize("suffix", [".tif", ".gif", ".png", ".webp"])
def test_further_frames_are_named_and_can_be_picked(tmp_path, suffix):
    first, second = (Image.new("RGB", (4, 4), (level,) * 3) for level in (10, 200))
    first.save(path := tmp_path / f"stack{suffix}", save_all=True, append_images=[second], lossless=True)
    with pytest.warns(Notice, match=r"modality\.frame"):
        assert np.max(open_image(path)) == 10
    assert np.max(open_image(path, frame=1)) == 200
    with pytest.raises(HaltwiseError, match="fewer frames"):
        open_image(path, frame=2)


def test_levels_that_are_lost_are_named(tmp_path):
    with pytest.warns(Notice, match="nearly black"):
        open_image(np.full((5, 5), 250, np.uint16))
    encoder = av.CodecContext.create("png", "w")
    encoder.width, encoder.height, encoder.pix_fmt = 4, 4, "rgb48be"
    frame = av.VideoFrame.from_ndarray(np.full((4, 4, 3), 250, np.uint16), "rgb48be")
    (tmp_path / "a.png").write_bytes(bytes(encoder.encode(frame)[0]))
    with pytest.warns(Notice, match="16 bits of colour"):
        open_image(tmp_path / "a.png")
