"""wav2vec2 from transformers."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor
from torchaudio.transforms import Resample

from haltwise.interfaces.modality import Modality
from haltwise.pretrained.family import Conversion, Family, Outputs
from haltwise_runtime.errors import HaltwiseError

_BLOCK = {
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
class Wav2Vec2(Family):
    """wav2vec2 and XLS-R from transformers, with or without a CTC head."""

    model_types = ("wav2vec2",)

    def convert(self) -> Conversion:
        pretrained, config = self.pretrained, self.pretrained.load("AutoConfig")
        if config.add_adapter or config.adapter_attn_dim:
            raise HaltwiseError("it has adapters.")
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
        return Conversion(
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
            blocks=[pretrained.take(_BLOCK, f"encoder.layers.{index}.") for index in range(core["max_steps"])],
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
        length, direction, bias = (weights[_POSITIONS + name] for name in (*names, "bias"))
        positions = length * direction / direction.norm(dim=(0, 1), keepdim=True)  # Weight normalisation, done once.
        return self.pretrained.take(layers) | {"positions.weight": positions, "positions.bias": bias}

    def _head(self) -> tuple[list[str], dict[str, Tensor]]:
        """The units, and the head's weights. Our blank comes first."""
        tokenizer, head = self.pretrained.load("AutoTokenizer"), self.pretrained.take({"project": "lm_head"})
        units = _units(tokenizer, len(head["project.bias"]))
        order = sorted(range(len(units)), key=lambda index: index != tokenizer.pad_token_id)
        return [units[index] for index in order], {name: weight[order] for name, weight in head.items()}

    def original(
        self, modality: Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], Outputs]:
        model = self.pretrained.load("AutoModelForCTC" if with_head else "AutoModel").to(device)
        extractor = self.pretrained.load("AutoFeatureExtractor")
        tokenizer = self.pretrained.load("AutoTokenizer") if with_head else None
        units = _units(tokenizer, model.config.vocab_size) if with_head else []

        def run(clips: Sequence[Any]) -> Outputs:
            """Clip by clip, because padding changes the base model's answers."""
            states, answers, scores = [], [], []
            for samples, rate_hz in clips:
                wave = F.pad(torch.tensor(samples), (0, int(not len(samples))))
                wave = _resampler(rate_hz, extractor.sampling_rate)(wave).numpy()
                inputs = extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt")
                last, logits = self.run(model, **inputs)
                states.append(last[0])
                if tokenizer is not None and logits is not None:
                    answers.append({"text": " ".join(tokenizer.decode(logits[0].argmax(dim=1).tolist()).split())})
                    scores.append(logits[0].log_softmax(dim=1))
            return Outputs(states, answers, scores, units)

        return run


def _units(tokenizer: Any, count: int) -> list[str]:
    units = tokenizer.convert_ids_to_tokens(list(range(count)))
    units = [" " if unit == tokenizer.word_delimiter_token else unit for unit in units]
    return [unit.lower() if tokenizer.do_lower_case else unit for unit in units]


@cache
def _resampler(from_hz: int, to_hz: int) -> Any:
    """The filter of the audio modality. An odd rate is rounded, since its filter would take gigabytes."""
    return Resample(max(25, round(from_hz / 25) * 25), to_hz, "sinc_interp_kaiser", lowpass_filter_width=32)
