"""A modality reads a source into a sample; its encoder turns a batch of samples into tokens."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from haltwise.interfaces.samples import Batch, Sample, in_torch
from haltwise.model.tokens import Tokens
from haltwise_runtime import options as base
from haltwise_runtime.examples import suffix_among
from haltwise_runtime.preprocessing import base as preprocessing

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Modality(ABC):
    """One kind of input. It holds no weights, because it runs in the data loader."""

    Options: ClassVar[type[base.Options]] = base.Options
    default_encoder: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    """The endings of its files."""
    is_inline: ClassVar[bool] = False
    """Whether a string is the input itself, rather than the path of a file."""
    has_words: bool = False
    """Whether its segments are a text's words, which every window of `read_windows` numbers in its `Wording`."""
    takes_pairs: bool = False
    """Whether an input may be a tuple of two, as a question and its context are."""
    needs_pairs: bool = False
    """Whether each must be."""
    columns: ClassVar[tuple[str, ...]] = ()
    """Headers under which a table usually holds this input."""
    pair_columns: ClassVar[tuple[tuple[str, str], ...]] = ()
    """Likewise for a pair. A modality that has any has an option `pairs`, which training sets by the data."""
    excerpt_columns: ClassVar[tuple[str, ...]] = ()
    """Columns that pick a part of a file, the first by its start. Where a row fills one, its source is an `Excerpt`."""
    adjustable: ClassVar[tuple[str, ...]] = ()
    """Options that a user may change after training."""
    is_fallback: ClassVar[bool] = False
    """Whether it gives way to any other modality that recognises the same inputs."""
    augment_moves: ClassVar[bool] = True
    """Whether `augment` may move things between segments. If so, tasks that label each place train without it."""
    is_scalable: ClassVar[bool] = False
    """Whether its samples are grids that still mean the same at a lower resolution, as pictures do."""
    only_task: ClassVar[str | None] = None
    """The one task that can use it, if it is tied to one."""

    def __init__(self, options: Any) -> None:
        self.options = options

    def __init_subclass__(cls) -> None:
        cls.suffixes = preprocessing.as_suffixes(cls.suffixes)

    @classmethod
    def recognises(cls, source: object) -> bool:
        """Whether a source is of this kind. Asked when a config names no modality."""
        if isinstance(source, str):
            return cls.is_inline
        if isinstance(source, np.ndarray | Tensor):
            return ".npy" in cls.suffixes and source.ndim in (1, 2)
        return isinstance(source, os.PathLike) and suffix_among(source, cls.suffixes) is not None

    def toy_sources(self) -> Sequence[Any]:
        """For `check_plugin`: about eight small made-up inputs, of different lengths where that is possible."""
        return ()

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        """Learn a vocabulary or statistics from the training split. The result is saved, as JSON."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take up what `fit` returned. Called before any `read`, in training and after loading."""

    def encoder_options(self) -> dict[str, Any]:
        """Facts that an encoder needs, such as a vocabulary's size. They fill its options of the same name."""
        return {}

    def finest_segments(self, stride: int) -> dict[str, Any]:
        """Options that cut an input as finely as an encoder of this `stride` allows, and change nothing else."""
        return {}

    def decode(self, source: Any) -> Any:
        """Bring a file into memory, as a source that `read` accepts too. This is what `bench` times apart."""
        return source

    def _in_halves(self, window: Sample) -> list[Sample]:
        """Two shorter windows in its place, if it can be cut."""
        return []

    def _extent(self, source: Any) -> float | None:
        """Where a long input ends, in the unit of its segments, if that can be told without reading it."""
        return None

    @abstractmethod
    def read(self, source: Any) -> Sample:
        """One input's values and segments. Raise `HaltwiseError` for a source that cannot be used."""

    def read_whole(self, source: Any) -> Sample:
        """As `read`, for training a task that `joins`: an input that `read` would cut must be refused."""
        return self.read(source)

    def read_windows(self, source: Any) -> Iterator[Sample]:
        """For a task that `joins`: a long input as overlapping windows, whose segments say where each lies."""
        yield self.read(source)

    def draw(self, source: Any, axes: "Axes") -> None:
        """Show an input, in the unit of its segments. By default, a sequence is a strip of its channels."""
        sample = self.read(source)
        starts, ends = sample.segments.bounds
        values = sample.values.float().reshape(*sample.segments.ids.shape, -1).numpy()
        if len(starts) == 1:
            axes.imshow(values.T, "gray_r", origin="lower", aspect="auto", extent=(starts[0], ends[0], 0, 1))
            axes.set(xlabel=sample.segments.unit, yticks=[])
        elif len(starts) == 2:
            axes.imshow(values.mean(axis=2), "gray", extent=(starts[0], ends[0], ends[1], starts[1]))

    def augment(self, sample: Sample) -> Sample:
        """A random variation for training. The generators are seeded; `sample` is cached, so leave it unchanged."""
        return sample

    def perturb(self, sample: Sample, level: float) -> Sample:
        """With noise, for the report: `level` times the values' own spread, or half that share of ids drawn anew."""
        values = sample.values
        if values.is_floating_point() or values.dtype == torch.uint8:
            noisy = values + level * values.float().std(correction=0) * torch.randn(values.shape)
            return replace(
                sample, values=(noisy if values.is_floating_point() else noisy.clamp(0, 255)).to(values.dtype)
            )
        drawn = torch.randint(int(values.min()), int(values.max()) + 1, values.shape).to(values.dtype)
        return replace(sample, values=torch.where(torch.rand(values.shape) < level / 2, drawn, values))


class NumpyModality(Modality):
    """A modality that reads through a `haltwise_runtime.Preprocessor`, so that its exports run without torch."""

    Preprocessor: ClassVar[type[preprocessing.Preprocessor]]
    """It also gives this class its `suffixes`, `is_inline` and `adjustable`, and by default its `Options`."""
    _in_torch = staticmethod(in_torch)

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.preprocessor = self.Preprocessor(options)
        self.has_words = self.preprocessor.has_words

    def __init_subclass__(cls) -> None:
        for name in {"Options", "suffixes", "is_inline", "adjustable"} - vars(cls).keys():
            if "Preprocessor" in vars(cls):
                setattr(cls, name, getattr(cls.Preprocessor, name))
        super().__init_subclass__()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.preprocessor.restore(state)
        self.takes_pairs, self.needs_pairs = self.preprocessor.takes_pairs, self.preprocessor.needs_pairs

    def decode(self, source: Any) -> Any:
        return self.preprocessor.decode(source)

    def _extent(self, source: Any) -> float | None:
        return self.preprocessor._extent(source)

    def _in_halves(self, window: Sample) -> list[Sample]:
        return list(map(in_torch, self.preprocessor._in_halves(window)))

    def read(self, source: Any) -> Sample:
        return in_torch(self.preprocessor.read(source))

    def read_whole(self, source: Any) -> Sample:
        return in_torch(self.preprocessor.read_whole(source))

    def read_windows(self, source: Any) -> Iterator[Sample]:
        return map(in_torch, self.preprocessor.read_windows(source))


class Encoder(nn.Module, ABC):
    """The weights between a modality and the core. Subclasses are built as `cls(options, dim)`."""

    Options: ClassVar[type[base.Options]] = base.Options
    modality: ClassVar[str | None] = None
    """The modality that it serves. Only an encoder that is some modality's `default_encoder` can do without it."""
    modality_options: ClassVar[Mapping[str, Any]] = {}
    """Options that it needs that modality to have. They apply unless the config says otherwise."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tokens:
        """An input's tokens must not depend on its padding, nor in evaluation on its neighbours."""

    def pretrained(self) -> Iterable[nn.Parameter]:
        """The weights that `fetch` fills. They learn slowly, at `optimizer.pretrained_lr`."""
        return ()

    def fetch(self) -> None:
        """Called once before training, unless `--init` gives the encoder. Loading a model never calls it."""
