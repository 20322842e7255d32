"""Turn a file, a PIL image or an array into the picture that a viewer would show, or into its deep grey levels."""

import functools
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.numpyfiles import untensored

_PILLOW_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm"),
)
IMAGE_SUFFIXES = (*_PILLOW_SUFFIXES, ".heic", ".heif", ".hif")
MAX_PIXELS = 80_000_000  # Below the size at which Pillow warns of a decompression bomb.

_CHANNEL_COUNTS = (1, 3, 4)
_ROUNDING_SLACK = 1e-3  # Resizing leaves floats just outside 0..1.
_DARKEST = 16  # Of 255. A deep image that stays under this has lost nearly all of its levels.
_ORIENTATION_KEYS = frozenset({"exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"})
_TURN_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow's readers share no error class for bad bytes.
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, TypeError, EOFError, IndexError, RuntimeError, struct.error)


def open_image(source: object, *, frame: int | None = None, keeps_depth: bool = False) -> Image.Image:
    """A loaded, upright image in mode "L" or "RGB", with transparent parts on white.

    `source` is a path, a PIL image, or an array or tensor (HW, HWC or CHW) of uint8, uint16, booleans or floats
    in 0..1. It is never altered, and a PIL image that needs no change is returned itself.
    With `keeps_depth`, a grey image of more than 8 bits comes in mode "F" or one of the "I" modes, with its own values.
    """
    if isinstance(source, Image.Image):
        return _as_viewed(source, keeps_depth)
    if isinstance(pixels := untensored(source), np.ndarray):
        return _from_array(pixels, keeps_depth, prefer_channels_first=pixels is not source)
    if isinstance(source, str | Path):
        return _from_file(Path(source), frame, keeps_depth)
    raise HaltwiseError(
        f"Cannot read an image from {type(source).__name__}. Give a path, a PIL image, a NumPy array or a tensor."
    )


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _from_file(path: Path, frame: int | None, keeps_depth: bool) -> Image.Image:
    try:
        with path.open("rb") as file:
            image = _identified(file)
            _check_size(image.width, image.height, str(path))
            _choose_frame(image, frame, path)
            if not is_deep(image) and any(";16B" in str(tile[3]) or ";16L" in str(tile[3]) for tile in image.tile):
                notice("an image with 16 bits of colour is read at 8 bits. In grey, it would keep its levels.")
            return _as_viewed(image, keeps_depth, path)
    except FileNotFoundError as error:
        raise HaltwiseError(f"{path}: no such image file. Check the path.") from error
    except IsADirectoryError as error:
        raise HaltwiseError(f"{path}: is a folder. Give the images in it.") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise HaltwiseError(f"{path}: is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except UnidentifiedImageError as error:
        raise HaltwiseError(
            f"{path}: is corrupt, or not an image in a known format (SVG is not). Save it as JPEG or PNG."
        ) from error
    except _DECODING_ERRORS as error:
        raise HaltwiseError(f"{path}: cannot be read ({error}). Replace or remove it.") from error


def _identified(file: BinaryIO) -> ImageFile.ImageFile:
    try:
        return Image.open(file, formats=_formats())
    except UnidentifiedImageError:
        file.seek(0)
        if file.read(8)[4:] != b"ftyp":
            raise
    import pi_heif  # Its reader is called, not registered, which would change Pillow for the user's own code.

    file.seek(0)
    image: ImageFile.ImageFile = pi_heif.HeifImageFile(file)
    return image


def _choose_frame(image: Image.Image, frame: int | None, path: Path) -> None:
    if not getattr(image, "is_animated", False):
        return
    if frame is None:
        notice("of a file's several frames or pages, one is read. modality.frame picks it, from 0.")
        return
    try:
        image.seek(frame)
    except EOFError as error:
        raise HaltwiseError(f"{path}: modality.frame is {frame}, but it has fewer frames.") from error


@functools.cache
def _formats() -> tuple[str, ...]:
    """Pillow picks a reader by content, and would hand PostScript named .jpg to Ghostscript."""
    known = Image.registered_extensions()
    return tuple(dict.fromkeys(known[suffix] for suffix in _PILLOW_SUFFIXES if suffix in known))


def _as_viewed(image: Image.Image, keeps_depth: bool, path: Path | None = None) -> Image.Image:
    name = str(path) if path else str(getattr(image, "filename", "") or "The image")
    _check_size(image.width, image.height, name)
    try:
        image.load()
    except _DECODING_ERRORS as error:
        raise HaltwiseError(f"{name}: is corrupt or cut short ({error}). Replace or remove it.") from error
    viewed = image if keeps_depth and is_deep(image) else _flatten(image, name)
    if (turn := _pending_turn(image)) is not None:
        viewed = viewed.transpose(turn)
    if viewed is not image:
        viewed.info = {}  # An inherited orientation or transparent colour would be applied again.
    return viewed


def _pending_turn(image: Image.Image) -> Image.Transpose | None:
    if _ORIENTATION_KEYS.isdisjoint(image.info):
        return None
    try:
        return _TURN_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DECODING_ERRORS:
        return None  # A viewer, too, shows a picture with damaged metadata as it is stored.


def _flatten(image: Image.Image, name: str) -> Image.Image:
    """Bring any mode to "L" or "RGB"."""
    if is_deep(image):
        return _from_deep_grey(image, name)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    with_alpha = image.convert(mode + "A")
    canvas = Image.new(mode, image.size, "white")
    canvas.paste(with_alpha.convert(mode), mask=with_alpha.getchannel("A"))
    return canvas


def _from_deep_grey(image: Image.Image, name: str) -> Image.Image:
    """Pillow's own conversion clips these modes at 255 rather than scaling them."""
    pixels = np.asarray(image)
    if image.mode == "I" and pixels.min() >= 0 and pixels.max() <= 65_535:
        pixels = pixels.astype(np.uint16)  # Pillow widens some 16-bit formats, such as PGM.
    grey = _to_uint8(pixels, name)
    if "transparency" in image.info:
        grey[pixels == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _from_array(pixels: NDArray[Any], keeps_depth: bool, *, prefer_channels_first: bool) -> Image.Image:
    """Where both the first and the last axis could be the channels, the convention of the array's library decides."""
    shape = pixels.shape
    if pixels.ndim == 3 and shape[0] in _CHANNEL_COUNTS and (prefer_channels_first or shape[2] not in _CHANNEL_COUNTS):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[:, :, 0]
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in _CHANNEL_COUNTS):
        raise HaltwiseError(
            f"An array of shape {shape} is not one image. Give (height, width), (height, width, channels) or "
            "(channels, height, width), with 1, 3 or 4 channels."
        )
    name = "The image array"
    _check_size(pixels.shape[1], pixels.shape[0], name)
    if keeps_depth and pixels.ndim == 2 and pixels.dtype.kind in "iuf" and pixels.dtype != np.uint8:
        return Image.fromarray(pixels if pixels.dtype == np.uint16 else pixels.astype(np.float32))
    return _flatten(Image.fromarray(_to_uint8(pixels, name)), name)


def _to_uint8(pixels: NDArray[Any], name: str) -> NDArray[np.uint8]:
    kind, size = pixels.dtype.kind, pixels.dtype.itemsize
    if (kind, size) == ("u", 1):
        return pixels
    if (kind, size) == ("u", 2):
        full_scale = 65_535
    elif kind in "fb":
        full_scale = 1
        low, high = float(pixels.min()), float(pixels.max())
        if not (low >= -_ROUNDING_SLACK and high <= 1 + _ROUNDING_SLACK):  # NaN fails too.
            raise HaltwiseError(
                f"{name}: float pixels must lie in 0..1, but these run from {low:g} to {high:g}. "
                "Divide 0..255 values by 255, and undo any normalisation; for deep grey, set modality.levels."
            )
    else:
        raise HaltwiseError(
            f"{name}: {pixels.dtype} pixels have no agreed range. Convert them to uint8, uint16 or floats in 0..1; "
            "for deep grey, set modality.levels."
        )
    scaled = pixels.astype(np.float32) * np.float32(255 / full_scale)
    if kind == "u" and 0 < scaled.max() < _DARKEST:
        notice(
            "a 16-bit image uses little of its range, so this model sees it as nearly black. "
            "For grey images, set modality.levels to the values of black and white, such as [0,4095]."
        )
    return np.asarray(scaled.round(), dtype=np.uint8)


def _check_size(width: int, height: int, name: str) -> None:
    if width * height > MAX_PIXELS:
        raise HaltwiseError(f"{name}: {width}x{height} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    if width * height == 0:
        raise HaltwiseError(f"{name}: is {width}x{height}, so it has no pixels. Check how it was cropped.")
