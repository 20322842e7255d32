"""ViT and DeiT from timm."""

from collections.abc import Callable, Sequence
from typing import Any, final

import timm
import torch
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from torch import Tensor, nn

from haltwise.errors import HaltwiseError
from haltwise.interfaces.modality import Modality
from haltwise.pretrained.family import Conversion, Family, Outputs, labelled
from haltwise.pretrained.hub import Pretrained
from haltwise.pretrained.vision import stacks, take_blocks, vision_transformer

_BLOCK = {
    "attention_norm": "norm1",
    "attention_in": "attn.qkv",
    "attention_out": "attn.proj",
    "feed_forward.0": "norm2",
    "feed_forward.1": "mlp.fc1",
    "feed_forward.3": "mlp.fc2",
}
_SCALES = {"attention_scale": "ls1.gamma", "feed_forward_scale": "ls2.gamma"}


@final
class TimmVit(Family):
    """ViT, DeiT and DeiT III from timm, with a class token. (Its other models serve as stems: encoder=image_timm.)"""

    @classmethod
    def recognises(cls, pretrained: Pretrained) -> bool:
        name = str(pretrained.config.get("architecture"))
        return name.startswith(("vit_", "deit_", "deit3_")) and timm.is_model(name)

    @classmethod
    def repository(cls, name: str) -> str | None:
        if ":" in name or not timm.is_model(name):
            return None
        try:
            config = timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise HaltwiseError(f"{name}: timm has no weights with that tag.") from error
        return None if config is None else config.hf_hub_id

    def convert(self) -> Conversion:
        pretrained, model, given = self.pretrained, self._model(), self._preprocessing()
        if getattr(model, "cls_token", None) is None or model.global_pool != "token" or not _is_absent(model.norm_pre):
            raise HaltwiseError("it lacks a class token, pools otherwise, or has a norm before its blocks.")
        if given.get("crop_mode", "center") != "center" or given["interpolation"] not in ("bilinear", "bicubic"):
            raise HaltwiseError("its images are not cut to their middle square.")
        weights, first = pretrained.weights, model.blocks[0]
        leading = torch.cat([weights[name][0] for name in ("cls_token", "dist_token", "reg_token") if name in weights])
        positions = weights["pos_embed"][0]
        if not model.no_embed_class:
            leading, positions = leading + positions[: len(leading)], positions[len(leading) :]
        (head, pooling), size = self._head(), model.patch_embed.img_size[0]
        crop, scales = min(given.get("crop_pct") or 0.875, 1), {} if _is_absent(first.ls1) else _SCALES
        return vision_transformer(
            {
                "modality": {"size": size, "crop": crop, "resample": given["interpolation"]},
                "encoder": self._pixels() | {"antialias": True},
                "core": {
                    "dim": model.embed_dim,
                    "heads": first.attn.num_heads,
                    "mlp_ratio": first.mlp.fc1.out_features / model.embed_dim,
                    "activation": "gelu_tanh" if "tanh" in str(first.mlp.act).lower() else "gelu",
                    "norm_eps": first.norm1.eps,
                    "max_steps": len(model.blocks),
                    "pooling": pooling,
                },
                "task": {"name": "classification" if head else "embedding"},
            },
            {**pretrained.take({"embed.proj": "patch_embed.proj"}), "leading": leading, "positions": positions},
            rounds_crop=True,
            blocks=take_blocks(pretrained, "blocks.{}.", len(model.blocks), _BLOCK, scales),
            read_out={name: weights[f"norm.{name}"] for name in ("weight", "bias")},
            head=head,
            labels=self._labels(),
        )

    def _head(self) -> tuple[dict[str, Tensor], str]:
        """A distilled DeiT averages two heads, one on each of its two tokens."""
        if not self._labels():
            return {}, "first+mean"
        head = self.pretrained.take({"project": "head"})
        if "head_dist.weight" not in self.pretrained.weights:
            return head, "first"
        other = self.pretrained.take({"project": "head_dist"})
        weight = torch.cat([head["project.weight"], other["project.weight"]], dim=1) / 2
        bias = (head["project.bias"] + other["project.bias"]) / 2
        return {"project.weight": weight, "project.bias": bias}, "first+second"

    def _labels(self) -> list[str]:
        count, config = len(self.pretrained.weights.get("head.bias", ())), self.pretrained.config
        if count < 2:
            return []
        if names := config.get("label_names"):
            return self.distinct([str(names[str(n) if isinstance(names, dict) else n]) for n in range(count)])
        if subset := infer_imagenet_subset({"num_classes": count}):
            return self.distinct(list(ImageNetInfo(subset).label_descriptions(detailed=False)))
        return [str(index) for index in range(count)]

    def _preprocessing(self) -> Any:
        return self.pretrained.config.get("pretrained_cfg", self.pretrained.config)

    def _pixels(self) -> dict[str, Any]:
        return {f"pixel_{name}": self._preprocessing()[name] for name in ("mean", "std")}

    def _model(self) -> Any:
        config = self.pretrained.config
        options = {**config.get("model_args", {}), "num_classes": len(self.pretrained.weights.get("head.bias", ()))}
        options = {"global_pool": config.get("global_pool"), **options}
        if unsafe := {"pretrained", "checkpoint_path", "pretrained_cfg", "pretrained_cfg_overlay"} & options.keys():
            raise HaltwiseError(f"its model_args has {min(unsafe)}, which would load other weights.")
        model = timm.create_model(config["architecture"], **options)
        model.load_state_dict(self.pretrained.weights)
        return model.eval()

    def original(
        self, modality: Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], Outputs]:
        labels, model = self._labels() if with_head else [], self._model().to(device)

        def run(images: Sequence[Any]) -> Outputs:
            states, logits = list[Tensor](), list[Tensor]()
            for pixels in stacks(modality, images, self._pixels()):
                if pixels.shape[2:] != model.patch_embed.img_size:
                    model.set_input_size(tuple(pixels.shape[2:]))
                states += (features := model.forward_features(pixels.to(device))).unbind()
                logits += [model.forward_head(features)] if labels else []
            return labelled(states, torch.cat(logits), labels, "classification") if logits else Outputs(states)

        return run


def _is_absent(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Identity)
