"""How the Vision Transformers of transformers map onto our encoder, blocks and heads."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar, final

import torch
from torch import Tensor

import haltwise
from haltwise_image.pixels import standardised

_Names = Mapping[str, str | Sequence[str]]
_ATTENTION: _Names = {
    "attention_in": [f"attention.attention.{each}" for each in ("query", "key", "value")],
    "attention_out": "attention.output.dense",
}
_RESAMPLING = {2: "bilinear", 3: "bicubic"}
PRETRAINED_LR = 5e-5


class Vit(haltwise.Family):
    """ViT, from transformers."""

    model_types: ClassVar[tuple[str, ...]] = ("vit",)
    _layer: ClassVar[_Names] = {
        **_ATTENTION,
        "attention_norm": "layernorm_before",
        "feed_forward.0": "layernorm_after",
        "feed_forward.1": "intermediate.dense",
        "feed_forward.3": "output.dense",
    }

    def convert(self) -> haltwise.Conversion:
        pretrained, (modality, pixels), core = self.pretrained, self._preprocessing(), self.core_settings()
        positions = pretrained.weights["embeddings.position_embeddings"][0]
        patches = pretrained.take({"embed.proj": "embeddings.patch_embeddings.projection"})
        leading = pretrained.weights["embeddings.cls_token"][0] + positions[:1]
        encoder, options = vit_encoder(patches, leading, positions[1:])
        head = pretrained.take({"project": "classifier"}) if self._labels() else {}
        head, pooling = self._pooled(head, (modality["size"] // options["patch_px"]) ** 2)
        is_multiple = pretrained.config.get("problem_type") == "multi_label_classification"
        blocks = [self._block(f"encoder.layer.{index}.") for index in range(core["max_steps"])]
        return haltwise.Conversion(
            settings={
                "modality": modality,
                "encoder": options | pixels,
                "core": core | {"pooling": pooling, "layer_scale": "attention_scale" in blocks[0]},
                "task": {"name": "embedding" if not head else "multilabel" if is_multiple else "classification"},
                "optimizer": {"pretrained_lr": PRETRAINED_LR},
            },
            state=image_state(modality["size"], pixels),
            encoder=encoder,
            blocks=blocks,
            read_out={name: pretrained.weights[f"layernorm.{name}"] for name in ("weight", "bias")},
            head=head,
            labels=self._labels(),
        )

    def _block(self, prefix: str) -> dict[str, Tensor]:
        return self.pretrained.take(self._layer, prefix)

    def _pooled(self, head: dict[str, Tensor], patches: int) -> tuple[dict[str, Tensor], str]:
        """The head for our pooling, and that pooling. Early class tokens know little, so a new head gets both."""
        return head, "first" if head else "first+mean"

    def _labels(self) -> list[str]:
        count = len(self.pretrained.weights.get("classifier.bias", ()))
        is_usable = count > 1 and self.pretrained.config.get("problem_type") != "regression"
        return self.distinct(self.pretrained.labels(count)) if is_usable else []

    def _preprocessing(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options of the modality, and those of the encoder."""
        if not self.pretrained.settings("preprocessor_config.json"):
            raise haltwise.HaltwiseError("it has no image processor. Save that in the same folder.")
        given = self.pretrained.load("AutoImageProcessor")
        is_cropped = bool(getattr(given, "do_center_crop", False))
        size, shorter = given.crop_size if is_cropped else given.size, given.size.get("shortest_edge")
        is_square = size.get("height") is not None and size["height"] == size["width"]
        if not (is_square and bool(shorter) == is_cropped and int(given.resample) in _RESAMPLING):
            raise haltwise.HaltwiseError("its images are neither scaled to a square nor cut to the middle one.")
        channels, scale = (
            self.pretrained.config.get("num_channels", 3),
            255 * given.rescale_factor if given.do_rescale else 255,
        )
        mean, std = (given.image_mean, given.image_std) if given.do_normalize else (0.0, 1.0)
        pixels = {
            name: (torch.tensor(each, dtype=torch.float64).expand(channels) / scale).tolist()
            for name, each in (("pixel_mean", mean), ("pixel_std", std))
        }
        crop = size["height"] / shorter if shorter else None
        return image_options(size["height"], crop, _RESAMPLING[int(given.resample)]), pixels

    def original(
        self, modality: haltwise.Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], haltwise.Outputs]:
        is_multiple = self.pretrained.config.get("problem_type") == "multi_label_classification"
        labels, (_, pixels) = self._labels() if with_head and not is_multiple else [], self._preprocessing()
        model = self.pretrained.load("AutoModelForImageClassification" if labels else "AutoModel").to(device)
        options = {"interpolate_pos_encoding": True} if self.pretrained.config["model_type"] == "vit" else {}

        def run(images: Sequence[Any]) -> haltwise.Outputs:
            found = [self.run(model, pixel_values=each, **options) for each in stacks(modality, images, pixels)]
            answers = [each for _, logits in found if logits is not None for each in self.best_labels(logits, labels)]
            return haltwise.Outputs([each for states, _ in found for each in states], answers)

        return run


@final
class Dinov2(Vit):
    """DINOv2 up to its large size, from transformers."""

    model_types = ("dinov2",)
    _layer: ClassVar[_Names] = {
        **_ATTENTION,
        "attention_norm": "norm1",
        "feed_forward.0": "norm2",
        "feed_forward.1": "mlp.fc1",
        "feed_forward.3": "mlp.fc2",
    }

    def _block(self, prefix: str) -> dict[str, Tensor]:
        if self.pretrained.config.get("use_swiglu_ffn"):
            raise haltwise.HaltwiseError("its feed-forward layers are gated, as in DINOv2's giant size.")
        first, second = (self.pretrained.weights[f"{prefix}layer_scale{n}.lambda1"] for n in (1, 2))
        return super()._block(prefix) | {"attention_scale": first, "feed_forward_scale": second}

    def _pooled(self, head: dict[str, Tensor], patches: int) -> tuple[dict[str, Tensor], str]:
        """Its head reads the class token and the patches' mean. Our mean includes the class token."""
        if head:
            first, mean = head["project.weight"].chunk(2, dim=1)
            head = head | {"project.weight": torch.cat([first - mean / patches, mean * (1 + 1 / patches)], dim=1)}
        return head, "first+mean"


def vit_encoder(
    patches: Mapping[str, Tensor], leading: Tensor, positions: Tensor
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weights and the options of `image_vit`."""
    grid, (*_, height, width) = math.isqrt(len(positions)), patches["embed.proj.weight"].shape
    if grid**2 != len(positions) or height != width:
        raise haltwise.HaltwiseError("its patches or its images are not square.")
    weights = {**patches, "leading": leading, "positions": positions.reshape(grid, grid, -1)}
    return weights, {"name": "image_vit", "patch_px": height, "grid": grid, "leading": len(leading)}


def image_options(size: int, crop: float | None, resample: str) -> dict[str, Any]:
    return {"name": "image", "size": size, "crop": crop, "resample": resample, "segment_px": None}


def image_state(size: int, pixels: Mapping[str, Any]) -> dict[str, Any]:
    mean, std = pixels["pixel_mean"], pixels["pixel_std"]
    return {"size": size, "channels": len(mean), "mean": mean[0], "std": std[0], "range": None}


def stacks(modality: haltwise.Modality, images: Sequence[Any], pixels: Mapping[str, Any]) -> Iterator[Tensor]:
    """An original's inputs. They are scaled by our modality, so that it has our resolution and pays no more for it."""
    for _, alike in groupby((modality.read(each).values for each in images), key=lambda values: values.shape):
        yield standardised(torch.stack(list(alike)), pixels["pixel_mean"], pixels["pixel_std"])
