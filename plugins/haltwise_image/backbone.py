"""Any of timm's models as the stem."""

from collections.abc import Iterable
from typing import Any, Self, final

import timm
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

import haltwise
from haltwise_image.pixels import by_shape, standardised


@final
class TimmStem(haltwise.Encoder):
    """A timm backbone, up to one of its stages. Every input pays for it, whatever its depth."""

    modality = "image"

    class Options(haltwise.Options):
        model: str = "resnet18"
        """Its name in timm, with or without the tag of its weights."""
        stride: int = Field(default=16, ge=1)
        """It is cut after its last stage that has at most this many pixels a token."""
        pretrained: bool = True
        """Fetch its weights before training."""
        frozen: bool = False
        """Leave them as they are."""
        size: int = Field(default=32, ge=1)
        """Set by the modality."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.options, self._name = options, options.model.removeprefix("timm/")
        if ":" in self._name or not timm.is_model(self._name):
            raise haltwise.HaltwiseError(f"timm has no model {options.model!r}. `timm.list_models()` names them all.")
        if options.frozen and not options.pretrained:
            raise haltwise.HaltwiseError("encoder.frozen would keep random weights. Set encoder.pretrained too.")
        try:
            self._config = timm.get_pretrained_cfg(self._name) or timm.models.PretrainedCfg()
            whole = self._create(list(range(len(self._create(None).feature_info.info))))
        except (RuntimeError, AssertionError, TypeError) as error:
            raise haltwise.HaltwiseError(f"timm cannot give the stages of {options.model!r}: {error}") from error
        strides = whole.feature_info.reduction()
        self._stage = max((n for n, each in enumerate(strides) if each <= options.stride), default=0)
        self.stride, channels = strides[self._stage], whole.feature_info.channels()[self._stage]
        self.backbone = self._create([self._stage]).requires_grad_(not options.frozen)
        self.project = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, dim))

    def _create(self, stages: list[int] | None, *, pretrained: bool = False) -> Any:
        given: dict[str, Any] = {} if stages is None else {"out_indices": stages}
        given |= {"img_size": self._side} if self._config.fixed_input_size else {}
        return timm.create_model(self._name, pretrained, features_only=True, **given)

    @property
    def _side(self) -> int:
        """For a model that takes one size alone. Patches of 14, 16 and 32 pixels all leave no pixel over."""
        patch = 14 if "patch14" in self._name else 32
        return -(-self.options.size // patch) * patch

    def pretrained(self) -> Iterable[nn.Parameter]:
        return list(self.backbone.parameters()) if self.options.pretrained else ()

    def fetch(self) -> None:
        if self.options.pretrained:
            try:
                self.backbone.load_state_dict(self._create([self._stage], pretrained=True).state_dict())
            except Exception as error:
                raise haltwise.HaltwiseError(
                    f"the weights of {self._name} could not be fetched: {str(error).strip().splitlines()[0][:200]} "
                    "Name others in encoder.model, or set encoder.pretrained=false."
                ) from error

    def train(self, mode: bool = True) -> Self:
        """Pretrained batch statistics stay as they are: a small batch's would be worse."""
        super().train(mode)
        self.backbone.train(mode and not self.options.pretrained)
        return self

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        return batch.tokens(self.project(by_shape(batch, self.stride, self._features)), stride=self.stride)

    def _features(self, values: Tensor) -> Tensor:
        rows, columns = (-(-side // self.stride) for side in values.shape[1:3])
        height, width = (
            (self._side,) * 2 if self._config.fixed_input_size else (rows * self.stride, columns * self.stride)
        )
        pixels = standardised(values, self._config.mean, self._config.std)
        features: Tensor = self.backbone(F.pad(pixels, (0, width - values.shape[2], 0, height - values.shape[1])))[0]
        if getattr(self.backbone, "output_fmt", "NCHW") == "NHWC":
            features = features.permute(0, 3, 1, 2)
        if features.shape[2:] != (grid := (height // self.stride, width // self.stride)):  # Unpadded convolutions.
            features = F.interpolate(features, grid, mode="bilinear")
        return features[:, :, :rows, :columns].permute(0, 2, 3, 1)
