"""Video as a modality."""

import random
from dataclasses import replace
from typing import TYPE_CHECKING, Any, final

import numpy as np
from numpy.typing import NDArray

import haltwise
from haltwise_runtime.preprocessing.video import VideoPreprocessor

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@final
class Video(haltwise.NumpyModality):
    """Short clips, as a few frames that are spread evenly over each. Their sound is not used."""

    Preprocessor = VideoPreprocessor
    default_encoder = "video_conv"
    is_fallback = True  # Audio reads most of the same files.

    class Options(VideoPreprocessor.Options):
        flip: bool = False
        """In training, mirror half of the clips. Off, because it would change the direction of a movement."""

    options: Options
    preprocessor: VideoPreprocessor

    @classmethod
    def recognises(cls, source: object) -> bool:
        return getattr(source, "ndim", None) == 4 or super().recognises(source)

    def toy_sources(self) -> list[NDArray[np.uint8]]:
        generator = np.random.default_rng(0)
        return [generator.integers(0, 256, (2 + index, 24, 24 + index, 3), np.uint8) for index in range(8)]

    def augment(self, sample: haltwise.Sample) -> haltwise.Sample:
        return replace(sample, values=sample.values.flip(2)) if self.options.flip and random.random() < 0.5 else sample

    def draw(self, source: Any, axes: "Axes") -> None:
        clip = self.preprocessor.decode(source)
        axes.imshow(clip.frames[len(clip.frames) // 2], extent=(0, clip.width, clip.height, 0))
        axes.set_axis_off()
