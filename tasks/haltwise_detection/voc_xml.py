"""Parses one Pascal VOC annotation file."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

from lxml import etree

import haltwise
from haltwise_detection.layout import clean, peek, report
from haltwise_detection.targets import Box, Corners, Objects, as_number, rotated
from haltwise_detection.unused import says_something

Element = etree._Element

_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)["']""")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_TURNED = ("cx", "cy", "w", "h", "angle")  # roLabelImg's, in radians.
_FLAGS = {
    "": False,
    "0": False,
    "0.0": False,
    "false": False,
    "unspecified": False,
    "1": True,
    "1.0": True,
    "true": True,
}
# What is read, and the bookkeeping that says nothing about the picture.
_KNOWN_TAGS = frozenset(
    {"folder", "filename", "path", "source", "owner", "size", "segmented", "object", "objects"}
    | {"name", "bndbox", "robndbox", "type", "difficult", "attributes"}
)


def looks_like_voc(file: Path) -> bool:
    return bool(re.search(r"<(\w+:)?annotation[\s>/]", peek(file, 4_096), re.IGNORECASE))


def parse(file: Path) -> Element | None:
    """The `<annotation>` element; `None` once the file has been reported as broken."""
    text = None
    with haltwise.checking(str(file)):
        text = _decoded(file)
    if text is None:
        return None
    # libxml2 refuses white space before a declaration. Without the declaration, every line keeps its number.
    body = re.sub(r"^(\s*)<\?xml\s[^>]*>", r"\1", text).encode()
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(body, parser)
    except etree.XMLSyntaxError as error:
        cause = re.sub(r",? line \d+(, column \d+)?", "", str(error.msg))
        report(f"{file}:{error.lineno or 1}", f"is not valid XML ({cause}). Mend it, or export it again.")
        return None
    for element in root.iter():
        if not isinstance(element.tag, str):
            report(f"{file}:{element.sourceline}", "it uses an XML entity, and those are not read. Write its text out.")
            return None
        element.tag = etree.QName(element).localname.lower()
    if root.tag != "annotation":
        cause = f"begins with <{root.tag}>, not <annotation>. Export the annotations as Pascal VOC."
        report(f"{file}:{root.sourceline}", cause)
        return None
    return root


def text_of(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _decoded(file: Path) -> str:
    try:
        content = file.read_bytes()
    except OSError:
        content = b""  # read_text words the error.
    declared = _DECLARED_ENCODING.match(content)
    encoding = declared[1].decode() if declared else "utf-8"
    # A declaration that is legible as ASCII cannot be UTF-16, whatever it claims, as .NET's often do.
    if encoding.lower().startswith("utf"):
        return haltwise.read_text(file)
    try:
        return content.decode(encoding)
    except (LookupError, ValueError) as error:
        cause = f"cannot be read in its declared encoding, {encoding} ({error})."
        raise haltwise.HaltwiseError(f"{cause} Save it as UTF-8, and declare that.") from error


def objects_of(root: Element, file: Path) -> Objects:
    boxes = []
    for element in _objects(root):
        with haltwise.checking(where := f"{file}:{element.sourceline}"):
            boxes.append(_box(element, where))
    width, height = (as_number(text_of(root, f"size/{side}")) for side in ("width", "height"))
    return Objects(tuple(boxes), declared_size=(width, height) if width > 0 and height > 0 else None)


def unused_tags(root: Element) -> Iterator[str]:
    for element in (root, *_objects(root)):
        for child in element:
            if child.tag not in _KNOWN_TAGS and (len(child) or says_something(child.text)):
                yield f"<{child.tag}>"
        for name, value in _attributes(element).items():
            if says_something(value) and (name != "rotation" or math.isnan(as_number(value))):
                yield repr(name[:40])


def _objects(root: Element) -> list[Element]:
    return root.findall("object") + root.findall("objects/object")


def _attributes(element: Element) -> dict[str, str]:
    return {text_of(each, "name"): text_of(each, "value") for each in element.findall("attributes/attribute")}


def _box(element: Element, where: str) -> Box:
    name, difficult = clean(text_of(element, "name")), text_of(element, "difficult")
    if not name:
        raise haltwise.HaltwiseError("an <object> has no <name>. Name its class, or remove it.")
    if difficult.lower() not in _FLAGS:
        raise haltwise.HaltwiseError(f"<difficult> is {difficult!r:.40}. Give 0 or 1.")
    return Box(_corners(element), name, where=where, is_difficult=_FLAGS[difficult.lower()])


def _corners(element: Element) -> Corners:
    frames = element.findall("bndbox") or element.findall("robndbox")
    if len(frames) != 1:
        raise haltwise.HaltwiseError(f"this object has {len(frames)} <bndbox> elements. Give it exactly one.")
    if frames[0].tag == "robndbox":
        x, y, width, height, angle = (_number(frames[0], tag) for tag in _TURNED)
        return rotated((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle % math.pi))
    x0, y0, x1, y1 = (_number(frames[0], tag) for tag in _CORNERS)
    degrees = as_number(_attributes(element).get("rotation"))  # CVAT writes a box as it was before it was turned.
    return (x0, y0, x1, y1) if math.isnan(degrees) else rotated((x0, y0, x1, y1), degrees)


def _number(frame: Element, tag: str) -> float:
    if math.isnan(value := as_number(text := text_of(frame, tag))):
        found = "a coordinate is not a number" if text else f"its <{tag}> is missing"
        raise haltwise.HaltwiseError(f"{found}. Give this object's box in pixels, such as 12 or 12.5.")
    return value
