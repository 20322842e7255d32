"""Parses one Pascal VOC annotation file, keeping the line of each element."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import final
from xml.parsers import expat

import haltwise
from haltwise_detection.layout import clean, peek, report
from haltwise_detection.targets import Box, Objects

_DECLARED_ENCODING = re.compile(rb"""\s*<\?xml[^>]*\sencoding\s*=\s*["']([\w.-]+)["']""")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


@final
@dataclass(slots=True)
class Element:
    tag: str
    where: str
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def all(self, tag: str) -> list["Element"]:
        return [child for child in self.children if child.tag == tag]

    def text_of(self, tag: str) -> str:
        return next((child.text.strip() for child in self.all(tag)), "")


def looks_like_voc(file: Path) -> bool:
    return bool(re.search(r"<(\w+:)?annotation[\s>/]", peek(file, 4_096), re.IGNORECASE))


def parse(file: Path) -> Element | None:
    """The `<annotation>` element; `None` once the file has been reported as broken."""
    text = None
    with haltwise.checking(str(file)):
        text = _decoded(file)
    if text is None:
        return None
    body = text.lstrip()  # Expat refuses white space before the declaration.
    skipped_lines = text.count("\n", 0, len(text) - len(body))
    parser, stack = expat.ParserCreate(), [Element("", str(file))]

    def place() -> str:
        return f"{file}:{parser.CurrentLineNumber + skipped_lines}"

    def start(tag: str, attributes: object) -> None:
        element = Element(tag.rpartition(":")[2].lower(), place())
        stack[-1].children.append(element)
        stack.append(element)

    def add_text(part: str) -> None:
        stack[-1].text += part

    def refuse_entity(name: str, *details: object) -> None:
        raise haltwise.HaltwiseError(f"it uses the XML entity {name!r}, and entities are not read. Write its text out.")

    parser.buffer_text = True
    parser.StartElementHandler = start
    parser.EndElementHandler = lambda tag: stack.pop()
    parser.CharacterDataHandler = add_text
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(body, True)
    except expat.ExpatError as error:
        report(place(), f"is not valid XML ({expat.ErrorString(error.code)}). Mend it, or export it again.")
        return None
    except haltwise.HaltwiseError as error:
        report(place(), str(error))
        return None
    (root,) = stack[0].children
    if root.tag != "annotation":
        report(root.where, f"begins with <{root.tag}>, not <annotation>. Export the annotations as Pascal VOC.")
        return None
    return root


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


def objects_of(root: Element) -> Objects:
    boxes = []
    for element in root.all("object"):
        with haltwise.checking(element.where):
            boxes.append(_box(element))
    for size in root.all("size"):
        width, height = _number(size.text_of("width")), _number(size.text_of("height"))
        if width > 0 and height > 0:
            return Objects(tuple(boxes), declared_size=(width, height))
    return Objects(tuple(boxes))


def _box(element: Element) -> Box:
    name, frames = clean(element.text_of("name")), element.all("bndbox")
    if not name:
        raise haltwise.HaltwiseError("an <object> has no <name>. Name its class, or remove it.")
    if len(frames) != 1:
        raise haltwise.HaltwiseError(f"the {name!r} object has {len(frames)} <bndbox> elements. Give it exactly one.")
    x0, y0, x1, y1 = (_coordinate(frames[0], tag) for tag in _CORNERS)
    difficult = element.text_of("difficult")
    if difficult.lower() not in _FLAGS:
        raise haltwise.HaltwiseError(f"<difficult> is {difficult!r:.40}. Give 0 or 1.")
    return Box((x0, y0, x1, y1), name, is_crowd=_FLAGS[difficult.lower()], where=element.where)


def _coordinate(frame: Element, tag: str) -> float:
    text = frame.text_of(tag)
    if not math.isfinite(value := _number(text)):
        found = f"{text!r:.40}" if text else "missing"
        raise haltwise.HaltwiseError(f"this object's <{tag}> is {found}. Give a number of pixels, such as 12 or 12.5.")
    return value


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
