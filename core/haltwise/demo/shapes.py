"""Made-up scenes: a few shapes, large and small, on a grainy ground."""

import numpy as np
from PIL import Image, ImageDraw

SHAPES = ("disc", "square", "triangle")
_WIDTH, _HEIGHT = 128, 96

Corners = tuple[int, int, int, int]


def make_scene(generator: np.random.Generator) -> tuple[Image.Image, list[tuple[str, Corners]]]:
    """The picture, and each shape with its box. Shapes do not touch."""
    image = Image.fromarray(generator.integers(0, 70, (_HEIGHT, _WIDTH, 3), dtype=np.uint8))
    pen = ImageDraw.Draw(image)
    placed: list[tuple[str, Corners]] = []
    for _ in range(generator.integers(1, 5)):
        side, shape = int(generator.integers(10, 44)), str(generator.choice(SHAPES))
        x0, y0 = int(generator.integers(_WIDTH - side)), int(generator.integers(_HEIGHT - side))
        x1, y1 = x0 + side, y0 + side
        if any(x0 <= box[2] and box[0] <= x1 and y0 <= box[3] and box[1] <= y1 for _, box in placed):
            continue
        colour = tuple(generator.integers(110, 256, 3).tolist())
        if shape == "triangle":
            pen.polygon([(x0, y1 - 1), (x1 - 1, y1 - 1), ((x0 + x1) // 2, y0)], fill=colour)
        else:
            (pen.ellipse if shape == "disc" else pen.rectangle)((x0, y0, x1 - 1, y1 - 1), fill=colour)
        placed.append((shape, (x0, y0, x1, y1)))
    return image, placed
