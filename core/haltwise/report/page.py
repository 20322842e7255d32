"""Fills the report's templates. Everything that goes into them is escaped."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from haltwise.report.palette import depth_colour, ink_on


def render(template: str, **values: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader("haltwise.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["tint"] = _tint
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return environment.get_template(template).render(values).encode(errors="replace")


def _tint(depth: int, cap: int) -> str:
    colour = depth_colour(depth, cap)
    return f"background:{colour};color:{ink_on(colour)}"
