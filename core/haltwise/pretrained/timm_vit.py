"""ViT and DeiT from timm."""

from collections.abc import Callable, Sequence
from typing import Any, final

import timm
import torch
from timm.data.imagenet_info import ImageNetInfo, infer_imagenet_subset
from timm.layers.attention import Attention
from timm.layers.mlp import Mlp
from timm.layers.patch_embed import PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from haltwise.interfaces.modality import Modality
from haltwise.pretrained.family import Conversion, Family, Outputs, labelled
from haltwise.pretrained.hub import Pretrained
from haltwise.pretrained.vision import stacks, take_blocks, vision_transformer
from haltwise_runtime.errors import HaltwiseError

_BLOCK = {
    "attention_norm": "norm1",
    "attention_in": "attn.qkv",
    "attention_out": "attn.proj",
    "feed_forward.0": "norm2",
    "feed_forward.1": "mlp.fc1",
    "feed_forward.3": "mlp.fc2",
}
_LEADING = ("cls_token", "dist_token", "reg_token")
_SCALES = {"attention_scale": "ls1.gamma", "feed_forward_scale": "ls2.gamma"}


@final
class TimmVit(Family):
    """ViT, DeiT and DeiT III from timm, also with registers or mean pooling. (Others are stems: encoder=image_timm.)"""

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
        if lacking := _lacking(model) + _lacking_for_images(given):
            raise HaltwiseError(f"we lack its {' and its '.join(lacking)}.")
        weights, first = pretrained.weights, model.blocks[0]
        leading = torch.cat([torch.zeros(0, model.embed_dim), *(weights[n][0] for n in _LEADING if n in weights)])
        positions = weights["pos_embed"][0]
        if not model.no_embed_class:
            leading, positions = leading + positions[: len(leading)], positions[len(leading) :]
        (head, pooling), size = self._head(model), model.patch_embed.img_size[0]
        task: dict[str, Any] = {"name": "classification" if head else "embedding"}
        if self._is_normed_after_pooling(model):
            head, task = head | _norm(model.fc_norm, "norm."), task | {"norm_eps": model.fc_norm.eps}
        read_out = _norm(model.norm) or ({} if "norm_eps" in task else _norm(model.fc_norm))
        skips_leading = model.global_pool == "avg" and not model.pool_include_prefix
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
                    "final_norm": bool(read_out),
                    "pooling": pooling,
                    "unpooled": len(leading) if skips_leading else 0,
                },
                "task": task,
            },
            {**pretrained.take({"embed.proj": "patch_embed.proj"}), "leading": leading, "positions": positions},
            rounds_crop=True,
            blocks=take_blocks(pretrained, "blocks.{}.", len(model.blocks), _BLOCK, scales),
            read_out=read_out,
            head=head,
            labels=self._labels(),
        )

    def _is_normed_after_pooling(self, model: Any) -> bool:
        """Otherwise its `fc_norm`, if any, serves as the norm of every token."""
        return model.global_pool == "avg" and not _is_absent(model.fc_norm) and bool(self._labels())

    def _head(self, model: Any) -> tuple[dict[str, Tensor], str]:
        """A distilled DeiT averages two heads, one on each of its two tokens."""
        is_mean = model.global_pool == "avg"
        if not self._labels():
            return {}, "mean" if is_mean or model.cls_token is None else "first+mean"
        head = self.pretrained.take({"project": "head"})
        if "head_dist.weight" not in self.pretrained.weights:
            return head, "mean" if is_mean else "first"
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
        last_norm = nn.Identity() if self._is_normed_after_pooling(model) else model.fc_norm

        def run(images: Sequence[Any]) -> Outputs:
            states, logits = list[Tensor](), list[Tensor]()
            for pixels in stacks(modality, images, self._pixels()):
                if pixels.shape[2:] != model.patch_embed.img_size:
                    model.set_input_size(tuple(pixels.shape[2:]))
                states += last_norm(features := model.forward_features(pixels.to(device))).unbind()
                logits += [model.forward_head(features)] if labels else []
            return labelled(states, torch.cat(logits), labels, "classification") if logits else Outputs(states)

        return run


def _lacking(model: Any) -> list[str]:
    """The parts of a model for which we have nothing."""
    if not isinstance(model, VisionTransformer):
        return [f"architecture, {type(model).__name__}"]
    block: Any = model.blocks[0]
    if type(block) is not Block:
        return [f"kind of block, {type(block).__name__}"]
    attention, mlp, embedding = (type(each) for each in (block.attn, block.mlp, model.patch_embed))
    pooling = {"map": "attention"}.get(model.global_pool, model.global_pool)
    departures = {
        f"pooling by {pooling}": pooling not in ("token", "avg", ""),
        "head on every token": not pooling and model.num_classes > 1,
        f"stem, {embedding.__name__}": embedding is not PatchEmbed,
        "norm on the patches": not _is_absent(getattr(model.patch_embed, "norm", None)),
        "way of doing without learned positions": model.pos_embed is None,
        "norm before the first block": not _is_absent(model.norm_pre),
        f"kind of norm, {type(block.norm1).__name__}": not isinstance(block.norm1, nn.LayerNorm),
        f"kind of attention, {attention.__name__}": attention is not Attention,
        "norms on queries and keys": not _is_absent(getattr(block.attn, "q_norm", None)),
        "norms inside its layers": any(not _is_absent(getattr(each, "norm", None)) for each in (block.attn, block.mlp)),
        f"feed-forward layer, {mlp.__name__}": mlp is not Mlp,
    }
    if mlp is Mlp:
        activation = type(block.mlp.act).__name__
        departures[f"activation, {activation}"] = not activation.startswith("GELU")
    return [name for name, applies in departures.items() if applies]


def _lacking_for_images(given: Any) -> list[str]:
    known = {"crop_mode": ("center", None), "interpolation": ("bilinear", "bicubic")}
    return [f"{name}, {given.get(name)}" for name, values in known.items() if given.get(name) not in values]


def _norm(layer: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    return dict(layer.state_dict(prefix=prefix))


def _is_absent(layer: object) -> bool:
    return layer is None or isinstance(layer, nn.Identity)
