"""Made-up images with their masks: a red rectangle and a green one, on noise."""

import numpy as np
import PIL.Image

HEIGHT, WIDTH, NAMES = 24, 32, ["background", "red", "green"]


def painting(seed):
    generator, mask = np.random.default_rng(seed), np.zeros((HEIGHT, WIDTH), np.uint8)
    for label, start in zip(generator.permutation([1, 2]), (0, 16), strict=True):
        top, left = generator.integers(10), start + generator.integers(5)
        mask[top : top + generator.integers(8, 14), left : left + generator.integers(8, 12)] = label
    colours = np.array([(60, 60, 60), (200, 0, 0), (0, 200, 0)])
    return (colours[mask] + generator.integers(1, 50, (HEIGHT, WIDTH, 3))).astype(np.uint8), mask


def write_paintings(folder, count, as_image=PIL.Image.fromarray, pattern="masks/{}.png"):
    (folder / "images").mkdir(parents=True)
    for index in range(count):
        pixels, mask = painting(index)
        PIL.Image.fromarray(pixels).save(folder / f"images/{index}.png")
        if as_image:
            (path := folder / pattern.format(index)).parent.mkdir(parents=True, exist_ok=True)
            as_image(mask).save(path)
    return folder
