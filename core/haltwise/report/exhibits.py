"""Gives each depth back to its segment, and shows it over the input: as tinted words, a heat map or a band."""

import base64
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise
from typing import Any, final

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from haltwise.data.datasets import source_of
from haltwise.data.store import Input
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.fusion import Fused
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.samples import Segments
from haltwise.interfaces.task import Task
from haltwise.report.style import as_image, depth_colour, ink_on
from haltwise.report.tracefile import Exhibit, Panel
from haltwise_runtime.errors import describe, diverted_notices, encodable, notice
from haltwise_runtime.examples import Example, Excerpt
from haltwise_runtime.pipeline import windows_of
from haltwise_runtime.policy import Outcome

_SHOWN_CHARACTERS = 1500
_NUMBERED_SEGMENTS, _SHOWN_FRAMES = 24, 4


@final
@dataclass(frozen=True)
class Placed:
    """An input, or one part or window of it."""

    part: str
    kind: str
    modality: Modality | None  # None for what was written, whose source is its text.
    source: Any
    segments: Segments
    depths: list[int]
    sizes: list[int]

    @property
    def text(self) -> str | None:
        """The text whose characters its places count, if they do."""
        if self.modality is None:
            return str(self.source)
        if self.segments.wording:
            return self.segments.wording.text
        decoded = self.modality.decode(self.source) if self.segments.unit == "character" else None
        return decoded if isinstance(decoded, str) else None


_RegionsOf = Callable[[Placed], Sequence[tuple[str, Sequence[float]]]]


def placed(loaded: LoadedModel, example: Example, item: Input, outcome: Outcome) -> Iterator[Placed]:
    config, modality, source, start = loaded.config, loaded.modality, source_of(example), 0
    written, depths = outcome.written, outcome.shown_depths
    given = len(outcome.depths) - len(written)
    for window in windows_of(item) if given else ():
        pieces = [("", config.modality.name, modality, source, window)]
        if isinstance(modality, Fused):
            pieces = [
                (name, config.parts[name].modality.name, part, modality.source_of(source, name), sample)
                for (name, part), sample in zip(modality.parts.items(), window.parts, strict=True)
            ]
        for name, kind, its_modality, its_source, sample in pieces:
            own = slice(start, min(start := start + len(sample.segments.places), given))
            yield Placed(name, kind or "", its_modality, its_source, sample.segments, depths[own], outcome.sizes[own])
    if written:
        edges = torch.tensor([0, *accumulate(map(len, written))]).float()
        segments = Segments(torch.arange(len(written)), edges.unfold(0, 2, 1), "character")
        yield Placed("written", "text", None, "".join(written), segments, outcome.depths[given:], outcome.sizes[given:])


def input_names(examples: Sequence[Example]) -> list[str]:
    """Each one's file or row, without the folders that all of them share, which are the machine's."""
    paths = []
    for example in examples:
        sources = example.source.values() if isinstance(example.source, Mapping) else [example.source]
        file = next((each for each in sources if isinstance(each, os.PathLike)), None)
        start = f" from {file.start}" if isinstance(file, Excerpt) and file.start else ""
        paths.append((os.fspath(file or example.where).replace("\\", "/") + start).split("/"))
    shared = len(os.path.commonprefix([each[:-1] for each in paths]))  # noqa: RUF071
    return ["/".join(each[shared:]) for each in paths]


def exhibit(
    loaded: LoadedModel,
    example: Example,
    item: Input,
    outcome: Outcome,
    regions_of: _RegionsOf = lambda _: (),
    **fields: Any,
) -> Exhibit:
    parts = [list(group) for _, group in groupby(placed(loaded, example, item, outcome), key=lambda each: each.part)]
    answer = outcome.answer if type(loaded.task).draw is not Task.draw else None  # The default is only a caption.
    return Exhibit(
        mean_steps=outcome.mean_steps,
        prediction=loaded.task.caption(outcome.answer)[:_SHOWN_CHARACTERS],
        panels=[_panel(windows, loaded.task, answer, regions_of) for windows in parts],
        **{"name": input_names([example])[0], **fields},
    )


def _panel(windows: Sequence[Placed], task: Task, answer: Mapping[str, Any] | None, regions_of: _RegionsOf) -> Panel:
    first, regions = windows[0], list({tuple(place) for each in windows for _, place in regions_of(each)})
    places = np.concatenate([each.segments.places.numpy() for each in windows])
    depths = np.concatenate(
        [np.pad(each.depths, (0, len(each.segments.places) - len(each.depths))) for each in windows]
    )
    places, depths = places[depths > 0], depths[depths > 0].astype(int)
    if (text := first.text) is not None:
        words = _words(text, places.astype(int).tolist(), depths.tolist())
        edges = enumerate(pairwise(accumulate((len(word) for word, _ in words), initial=0)))
        marked = [n for n, (start, end) in edges if words[n][1] and any(a < end and start < b for a, b in regions)]
        return Panel(part=first.part, words=words, marked=marked)
    try:
        with diverted_notices():
            return Panel(part=first.part, jpeg=_picture(first, places, depths, task, answer, regions))
    except Exception as error:
        notice(f"the {first.kind} plugin's drawing failed, so a plain strip is shown: {describe(error)}")
        return Panel(part=first.part, jpeg=_picture(first, places, depths, None, None, regions))


def _words(text: str, places: list[list[int]], depths: list[int]) -> list[tuple[str, int]]:
    words, shown_to = [], 0
    for (start, end), depth in sorted(zip(places, depths, strict=True)):
        if start >= _SHOWN_CHARACTERS:
            break
        piece = text[max(start, shown_to) : min(end, _SHOWN_CHARACTERS)]
        words += [(text[shown_to:start] + piece[: len(piece) - len(piece.lstrip())], 0), (piece.lstrip(), depth)]
        shown_to = max(shown_to, min(end, _SHOWN_CHARACTERS))
    rest = text[shown_to:_SHOWN_CHARACTERS] + " …" * (len(text) > _SHOWN_CHARACTERS)
    return [word for word in [*words, (rest, 0)] if word[0]]


def _picture(
    piece: Placed,
    places: Any,
    depths: Any,
    task: Task | None,
    answer: Mapping[str, Any] | None,
    regions: Sequence[Sequence[float]],
) -> str:
    """Without a task, the input itself is not drawn."""
    if places.shape[1] == 6:
        return _as_jpeg(_film(piece, places, depths, has_frames=task is not None))
    is_flat = places.shape[1] == 2
    height = (2.5 if task else 1.1) if is_flat else 3.3
    figure = Figure(figsize=(4.4, height), dpi=130, layout="constrained")
    if is_flat and task:
        axes, band = figure.subplots(2, height_ratios=[6, 1])
    else:
        axes = band = figure.subplots()
    if task and piece.modality:
        piece.modality.draw(piece.source, axes)
    if is_flat:
        start, end = places[:, 0].min(), places[:, 1].max()
        left, right = axes.get_xlim()
        is_aligned = task and abs(left - start) <= 0.1 * (end - start) and left < right <= end + 0.1 * (end - start)
        band.set(xlim=(left, right) if is_aligned else (start, end), ylim=(0, 1), yticks=[])
        band.set_xlabel((axes.get_xlabel() if is_aligned else "") or piece.segments.unit, parse_math=False)
        if is_aligned:
            axes.set(xlabel="", xticks=[])
        places = np.stack([places[:, 0], 0 * depths, places[:, 1], 0 * depths + 1], axis=1)
    elif not task:
        band.set(xlim=(places[:, 0].min(), places[:, 2].max()), ylim=(places[:, 3].max(), places[:, 1].min()))
    _tint(band, places, depths, alpha=1 if is_flat else 0.45)
    for x0, y0, x1, y1 in ((each[0], 0.04, each[1], 0.96) if is_flat else each for each in regions):
        for colour, dashes in (("white", "-"), ("black", "--")):
            band.add_artist(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, edgecolor=colour, linestyle=dashes))
    if task and answer:
        task.draw(encodable(answer), axes)
        axes.set_title("")  # The page gives the answer as text.
    return _as_jpeg(figure)


def _film(piece: Placed, places: Any, depths: Any, *, has_frames: bool) -> Figure:
    """A few of a video's frames, each under the depths of its moment."""
    (left, top, start), (right, bottom, end) = piece.segments.bounds
    frames = piece.modality.read(piece.source).values.float().numpy() if has_frames and piece.modality else None
    count = min(_SHOWN_FRAMES, len(np.unique(places[:, 2])))
    figure = Figure(figsize=(4.4, 2.3 * ((count + 1) // 2)), dpi=130, layout="constrained")
    for number in range(count):
        axes, share = figure.add_subplot((count + 1) // 2, min(count, 2), number + 1), (number + 0.5) / count
        if frames is not None:
            frame = frames[int(share * len(frames))].reshape(*frames.shape[1:3], -1)
            frame = (frame - frames.min()) / (np.ptp(frames) or 1)
            axes.imshow(frame if frame.shape[2] == 3 else frame.mean(axis=2), "gray", extent=(left, right, bottom, top))
        time = start + share * (end - start)
        axes.set(xlim=(left, right), ylim=(bottom, top), xticks=[], yticks=[])
        axes.set_xlabel(f"{piece.segments.unit} {time:.3g}", parse_math=False)
        is_then = (places[:, 2] <= time) & (time < places[:, 5])
        _tint(axes, places[is_then][:, [0, 1, 3, 4]], depths[is_then], alpha=0.45)
    return figure


def label_panels(loaded: LoadedModel, example: Example, label: Mapping[str, Any]) -> list[Panel]:
    """An image with its label drawn on it, where labels have places in images."""
    if loaded.task.axes != 2:
        return []
    axes = (figure := Figure(figsize=(4.4, 3.3), dpi=130, layout="constrained")).subplots()
    with diverted_notices():
        loaded.modality.draw(source_of(example), axes)
    loaded.task.draw(encodable(label), axes)
    return [Panel(part="with its label", jpeg=_as_jpeg(figure))]


def _as_jpeg(figure: Figure) -> str:
    jpeg = as_image(figure, "jpeg", bbox_inches="tight", pad_inches=0.03, pil_kwargs={"quality": 88})
    return base64.b64encode(jpeg).decode()


def _tint(axes: Axes, boxes: Any, depths: Any, *, alpha: float) -> None:
    (left, right), palette = sorted(axes.get_xlim()), {depth: depth_colour(depth) for depth in set(depths)}
    is_seen = (boxes[:, 0] < right) & (boxes[:, 2] > left)
    boxes, depths = boxes[is_seen], depths[is_seen]
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    is_few = len(depths) <= _NUMBERED_SEGMENTS
    tiles = PolyCollection(list(corners), facecolors=[palette[each] for each in depths], alpha=alpha)
    tiles.set(edgecolor="white", linewidth=0.6 * is_few)
    axes.add_collection(tiles, autolim=False)
    for (x0, y0, x1, y1), depth in zip(boxes, depths, strict=True) if is_few else ():
        if x1 - x0 > (right - left) / 45:
            plate = {"facecolor": palette[depth], "linewidth": 0, "pad": 1}
            middle = (x0 + x1) / 2, (y0 + y1) / 2
            ink = ink_on(palette[depth])
            axes.text(*middle, str(depth), ha="center", va="center", color=ink, fontsize=9, bbox=plate, clip_on=True)
