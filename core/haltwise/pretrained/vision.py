"""ViT and DINOv2 from transformers, and what every Vision Transformer needs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, ClassVar, final

import torch
from torch import Tensor

from haltwise.interfaces.modality import Modality
from haltwise.pretrained.family import Conversion, Family, Layers, Outputs, Weights, labelled, labels_of
from haltwise.pretrained.hub import Pretrained
from haltwise_runtime.errors import HaltwiseError

_ATTENTION: Layers = {
    "attention_in": [f"attention.attention.{each}" for each in ("query", "key", "value")],
    "attention_out": "attention.output.dense",
}
_RESAMPLING = {2: "bilinear", 3: "bicubic"}


class Vit(Family):
    """ViT, from transformers."""

    model_types: ClassVar[tuple[str, ...]] = ("vit",)
    _block: ClassVar[Layers] = {
        **_ATTENTION,
        "attention_norm": "layernorm_before",
        "feed_forward.0": "layernorm_after",
        "feed_forward.1": "intermediate.dense",
        "feed_forward.3": "output.dense",
    }
    _scales: ClassVar[Mapping[str, str]] = {}

    def convert(self) -> Conversion:
        pretrained, weights, core, task = self.pretrained, self.pretrained.weights, self.core_settings(), self._task()
        if pretrained.config.get("use_swiglu_ffn"):
            raise HaltwiseError("its feed-forward layers are gated, as in DINOv2's giant size.")
        positions, (modality, pixels) = weights["embeddings.position_embeddings"][0], self._preprocessing()
        patches = pretrained.take({"embed.proj": "embeddings.patch_embeddings.projection"})
        head = {} if task == "embedding" else pretrained.take({"project": "classifier"})
        head, pooling = self._pooled(head, (modality["size"] // patches["embed.proj.weight"].shape[-1]) ** 2)
        return vision_transformer(
            {"modality": modality, "encoder": pixels, "core": core | {"pooling": pooling}, "task": {"name": task}},
            {**patches, "leading": weights["embeddings.cls_token"][0] + positions[:1], "positions": positions[1:]},
            blocks=take_blocks(pretrained, "encoder.layer.{}.", core["max_steps"], self._block, self._scales),
            read_out={name: weights[f"layernorm.{name}"] for name in ("weight", "bias")},
            head=head,
            labels=self.distinct(pretrained.labels(len(head.get("project.bias", ())))),
        )

    def _pooled(self, head: dict[str, Tensor], patches: int) -> tuple[dict[str, Tensor], str]:
        """The head for our pooling, and that pooling. Early class tokens know little, so a new head gets both."""
        return head, "first" if head else "first+mean"

    def _task(self) -> str:
        kind = self.pretrained.config.get("problem_type")
        if len(self.pretrained.weights.get("classifier.bias", ())) < 2 or kind == "regression":
            return "embedding"
        return "multilabel" if kind == "multi_label_classification" else "classification"

    def _preprocessing(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The options of the modality, and those of the encoder."""
        if not self.pretrained.settings("preprocessor_config.json"):
            raise HaltwiseError("it has no image processor. Save that in the same folder.")
        given = self.pretrained.load("AutoImageProcessor")
        is_cropped = bool(getattr(given, "do_center_crop", False))
        size, shorter = given.crop_size if is_cropped else given.size, given.size.get("shortest_edge")
        if size.get("height") is None or size["height"] != size["width"]:
            raise HaltwiseError("its images are not made square, and we lack any other way to size them.")
        if bool(shorter) != is_cropped:
            raise HaltwiseError("its images are scaled to a fixed shape and then cropped, which we lack.")
        if int(given.resample) not in _RESAMPLING:
            raise HaltwiseError(f"we lack its way of scaling images, Pillow's filter {int(given.resample)}.")
        channels = self.pretrained.config.get("num_channels", 3)
        scale = 255 * given.rescale_factor if given.do_rescale else 255
        mean, std = (given.image_mean, given.image_std) if given.do_normalize else (0.0, 1.0)
        pixels = {
            name: (torch.tensor(each, dtype=torch.float64).expand(channels) / scale).tolist()
            for name, each in (("pixel_mean", mean), ("pixel_std", std))
        }
        crop = size["height"] / shorter if shorter else None
        return {"size": size["height"], "crop": crop, "resample": _RESAMPLING[int(given.resample)]}, pixels

    def original(
        self, modality: Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], Outputs]:
        model = self.pretrained.load("AutoModelForImageClassification" if with_head else "AutoModel").to(device)
        task, labels, (_, pixels) = self._task(), labels_of(model), self._preprocessing()
        options = {"interpolate_pos_encoding": True} if self.pretrained.config["model_type"] == "vit" else {}

        def run(images: Sequence[Any]) -> Outputs:
            found = [self.run(model, pixel_values=each, **options) for each in stacks(modality, images, pixels)]
            states, logits = [one for each, _ in found for one in each], [each for _, each in found if each is not None]
            return labelled(states, torch.cat(logits), labels, task) if logits else Outputs(states)

        return run


@final
class Dinov2(Vit):
    """DINOv2 up to its large size, from transformers."""

    model_types = ("dinov2",)
    _block: ClassVar[Layers] = {
        **_ATTENTION,
        "attention_norm": "norm1",
        "feed_forward.0": "norm2",
        "feed_forward.1": "mlp.fc1",
        "feed_forward.3": "mlp.fc2",
    }
    _scales: ClassVar = {"attention_scale": "layer_scale1.lambda1", "feed_forward_scale": "layer_scale2.lambda1"}

    def _pooled(self, head: dict[str, Tensor], patches: int) -> tuple[dict[str, Tensor], str]:
        """Its head reads the class token and the patches' mean. Our mean includes the class token."""
        if head:
            first, mean = head["project.weight"].chunk(2, dim=1)
            head = head | {"project.weight": torch.cat([first - mean / patches, mean * (1 + 1 / patches)], dim=1)}
        return head, "first+mean"


def vision_transformer(
    settings: Mapping[str, Mapping[str, Any]], encoder: Weights, *, rounds_crop: bool = False, **parts: Any
) -> Conversion:
    """Completes the settings from the weights, and lays the positions out as a grid. `parts` are a `Conversion`'s."""
    grid, (*_, height, width) = math.isqrt(len(encoder["positions"])), encoder["embed.proj.weight"].shape
    if height != width:
        raise HaltwiseError(f"its patches are {height} by {width} pixels, and ours are square.")
    if grid**2 != len(encoder["positions"]):
        raise HaltwiseError("its positions were learned for images that are not square.")
    options = {"name": "image_vit", "patch_px": height, "grid": grid, "leading": len(encoder["leading"])}
    mean, std = settings["encoder"]["pixel_mean"], settings["encoder"]["pixel_std"]
    state = {"size": settings["modality"]["size"], "channels": len(mean), "mean": mean[0], "std": std[0], "range": None}
    return Conversion(
        settings={
            "modality": {"name": "image", "segment_px": None, **settings["modality"]},
            "encoder": {**options, **settings["encoder"]},
            "core": {"layer_scale": "attention_scale" in parts["blocks"][0], **settings["core"]},
            "task": settings["task"],
            "optimizer": {"pretrained_lr": 5e-5},
        },
        state=state | ({"rounds_crop": True} if rounds_crop else {}),
        encoder={**encoder, "positions": encoder["positions"].reshape(grid, grid, -1)},
        **parts,
    )


def take_blocks(
    pretrained: Pretrained, prefix: str, count: int, block: Layers, scales: Mapping[str, str]
) -> list[Weights]:
    return [
        pretrained.take(block, start) | {ours: pretrained.weights[start + theirs] for ours, theirs in scales.items()}
        for start in map(prefix.format, range(count))
    ]


def stacks(modality: Modality, images: Sequence[Any], pixels: Mapping[str, Any]) -> Iterator[Tensor]:
    """An original's inputs. They are scaled by our modality, so that it has our resolution and pays no more for it."""
    mean, std = (255 * torch.tensor(pixels[name])[:, None, None] for name in ("pixel_mean", "pixel_std"))
    for _, alike in groupby((modality.read(each).values for each in images), key=lambda values: values.shape):
        yield (torch.stack(list(alike)).permute(0, 3, 1, 2) - mean) / std
