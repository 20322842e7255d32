"""How wav2vec2 maps onto our encoder, blocks and CTC head."""

from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from torch import Tensor

import haltwise
from haltwise_audio.features import resampled

_LAYER = {
    "attention_in": [f"attention.{each}_proj" for each in "qkv"],
    "attention_out": "attention.out_proj",
    "attention_norm": "layer_norm",
    "feed_forward.0": "final_layer_norm",
    "feed_forward.1": "feed_forward.intermediate_dense",
    "feed_forward.3": "feed_forward.output_dense",
}
_POSITIONS = "encoder.pos_conv_embed.conv."
_WINDOW_SECONDS = 30


@final
class Wav2Vec2(haltwise.Family):
    """wav2vec2 and XLS-R from transformers, with or without a CTC head."""

    model_types = ("wav2vec2",)

    def convert(self) -> haltwise.Conversion:
        pretrained, config = self.pretrained, self.pretrained.load("AutoConfig")
        if config.add_adapter or config.adapter_attn_dim:
            raise haltwise.HaltwiseError("it has adapters.")
        extractor, is_pre_norm = pretrained.load("AutoFeatureExtractor"), config.do_stable_layer_norm
        core = self.core_settings(norm="before" if is_pre_norm else "after")
        norm = {name: pretrained.weights[f"encoder.layer_norm.{name}"] for name in ("weight", "bias")}
        last_norm = {} if is_pre_norm else {f"last_norm.{name}": each for name, each in norm.items()}
        units, head = self._head() if pretrained.has_architecture("ForCTC") else ([], {})
        letters = [unit for unit in units if len(unit) == 1 and unit.isalpha()]
        has_upper, has_lower = (any(map(test, letters)) for test in (str.isupper, str.islower))
        transcription = {
            "name": "transcription",
            "lowercase": not (has_upper and has_lower),
            "capitals": has_upper and not has_lower,
            "units": "characters",
        }
        return haltwise.Conversion(
            settings={
                "modality": {"name": "audio", "features": "waveform", "time_mask": 0.05, "time_mask_ms": 200},
                "encoder": {
                    "name": "audio_wav2vec2",
                    "layers": list(zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True)),
                    "norm": "time" if config.feat_extract_norm == "group" else "channels",
                    "position_kernel": config.num_conv_pos_embeddings,
                    "position_groups": config.num_conv_pos_embedding_groups,
                    "last_norm": not is_pre_norm,
                    "norm_eps": config.layer_norm_eps,
                    "frozen": True,
                },
                "core": core,
                "task": transcription if head else {"name": "embedding"},
                "optimizer": {"pretrained_lr": 3e-5},
                "data": {"batch_tokens": 2048},
            },
            state={
                "sample_rate_hz": extractor.sampling_rate,
                "window_seconds": _WINDOW_SECONDS,
                "is_standardised": extractor.do_normalize,
            },
            encoder=self._encoder(len(config.conv_dim)) | last_norm,
            blocks=[pretrained.take(_LAYER, f"encoder.layers.{index}.") for index in range(core["max_steps"])],
            read_out=norm if is_pre_norm else {},
            head=head,
            labels=units,
        )

    def _encoder(self, convolutions: int) -> dict[str, Tensor]:
        weights, layers = self.pretrained.weights, {}
        for index in range(convolutions):
            layers[f"convolutions.{index}"] = (name := f"feature_extractor.conv_layers.{index}.") + "conv"
            layers |= {f"norms.{index}": f"{name}layer_norm"} if f"{name}layer_norm.weight" in weights else {}
        layers |= {"project.0": "feature_projection.layer_norm", "project.1": "feature_projection.projection"}
        is_old = f"{_POSITIONS}weight_g" in weights
        names = ("weight_g", "weight_v") if is_old else (f"parametrizations.weight.original{n}" for n in (0, 1))
        length, direction = (weights[_POSITIONS + name] for name in names)
        positions = length * direction / direction.norm(dim=(0, 1), keepdim=True)  # Weight normalisation, done once.
        return self.pretrained.take(layers) | {
            "positions.weight": positions,
            "positions.bias": weights[f"{_POSITIONS}bias"],
        }

    def _head(self) -> tuple[list[str], dict[str, Tensor]]:
        """The units, and the head's weights. Our blank comes first."""
        tokenizer, head = self.pretrained.load("AutoTokenizer"), self.pretrained.take({"project": "lm_head"})
        blank = tokenizer.pad_token_id
        order = [blank, *(index for index in range(len(head["project.bias"])) if index != blank)]
        units = tokenizer.convert_ids_to_tokens(order)
        units = [" " if unit == tokenizer.word_delimiter_token else unit for unit in units]
        return [unit.lower() if tokenizer.do_lower_case else unit for unit in units], {
            n: w[order] for n, w in head.items()
        }

    def original(
        self, modality: haltwise.Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], haltwise.Outputs]:
        model = self.pretrained.load("AutoModelForCTC" if with_head else "AutoModel").to(device)
        extractor = self.pretrained.load("AutoFeatureExtractor")
        tokenizer = self.pretrained.load("AutoTokenizer") if with_head else None

        def run(clips: Sequence[Any]) -> haltwise.Outputs:
            """Clip by clip, because padding changes the base model's answers."""
            states, answers = [], []
            for samples, rate_hz in clips:
                wave = resampled(torch.tensor(samples), rate_hz, extractor.sampling_rate).numpy()
                inputs = extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt")
                last, logits = self.run(model, **inputs)
                states.append(last[0])
                if tokenizer is not None and logits is not None:
                    answers.append({"text": " ".join(tokenizer.decode(logits[0].argmax(dim=1).tolist()).split())})
            return haltwise.Outputs(states, answers)

        return run
