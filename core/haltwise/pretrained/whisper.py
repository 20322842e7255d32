"""Whisper from transformers."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor

from haltwise.interfaces.modality import Modality
from haltwise.pretrained.family import Conversion, Family, Outputs
from haltwise.pretrained.hub import quiet_transformers
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.idling import PADDING_ALONE
from haltwise_runtime.preprocessing.sound.resampling import resampled
from haltwise_runtime.preprocessing.sound.whisper import RATE_HZ, WINDOW_FRAMES, WINDOW_S

_BLOCK = {
    "attention_norm": "self_attn_layer_norm",
    "attention_in": [f"self_attn.{each}_proj" for each in "qkv"],
    "attention_out": "self_attn.out_proj",
    "feed_forward.0": "final_layer_norm",
    "feed_forward.1": "fc1",
    "feed_forward.3": "fc2",
}
_CROSS = {
    "cross_norm": "encoder_attn_layer_norm",
    "cross_in": "encoder_attn.q_proj",
    "cross_out": "encoder_attn.out_proj",
}
_MARKS = {"start": "startoftranscript", "end": "endoftext", "previous": "startofprev", "no_times": "notimestamps"}
_MARKS |= {"transcribe": "transcribe", "translate": "translate"}
_FEWEST_MULTILINGUAL = 51865  # Tokens. An English-only model has one fewer.
_PACE = 0.03  # The learning rate is then about a fortieth of that of pretraining, at each size.
_MERGED, _RETRY = 13, 0.4


@final
class Whisper(Family):
    """Whisper from transformers, of every size, multilingual or English-only, and Distil-Whisper."""

    model_types = ("whisper",)
    _gives_way = True

    def convert(self) -> Conversion:
        pretrained, config = self.pretrained, self.pretrained.load("AutoConfig")
        if (
            config.max_source_positions * 2 != WINDOW_FRAMES
            or config.scale_embedding
            or config.activation_function != "gelu"
        ):
            raise HaltwiseError("its window is not 30 s, or its activation or its embeddings are not Whisper's.")
        if any(map(pretrained.has_architecture, ("ForAudioClassification", "ForCausalLM"))):
            raise HaltwiseError("it is only one half of Whisper.")
        layers, weights = config.encoder_layers, pretrained.weights
        core = {
            "dim": config.d_model,
            "heads": config.encoder_attention_heads,
            "min_steps": layers,
            "max_steps": layers,
        }
        core |= {
            "mlp_ratio": config.encoder_ffn_dim / config.d_model,
            "merged": _MERGED,
            "exits": "none",
            "pinned": False,
        }
        stem = pretrained.take({"first": "conv1", "second": "conv2"}, "model.encoder.")
        return Conversion(
            settings={
                "modality": {
                    "name": "audio",
                    "features": "whisper",
                    "bands": config.num_mel_bins,
                    "max_seconds": WINDOW_S,
                },
                "encoder": {"name": "audio_whisper"},
                "core": core | {"step_embedding": False},
                "stop_rule": {"name": "idle"},
                "halting": {"objective": "fixed"},
                "task": {"name": "whisper", **self._saved_options()},
                "optimizer": {"pretrained_lr": round(_PACE / config.d_model / layers**0.5, 7)},
                "data": {"batch_tokens": 4096},
            },
            policy={"threshold": PADDING_ALONE, "retry": _RETRY},
            state={"sample_rate_hz": RATE_HZ, "window_seconds": WINDOW_S},
            task_state=self._task_state(config),
            encoder=stem | {"positions": weights["model.encoder.embed_positions.weight"]},
            blocks=[pretrained.take(_BLOCK, f"model.encoder.layers.{index}.") for index in range(layers)],
            read_out={name: weights[f"model.encoder.layer_norm.{name}"] for name in ("weight", "bias")},
            head=self._head(config.decoder_layers),
        )

    def _head(self, count: int) -> dict[str, Tensor]:
        weights, layers = self.pretrained.weights, range(count)
        named: dict[str, Any] = {"decoder.norm": "layer_norm"}
        named["remember"] = [f"layers.{index}.encoder_attn.{each}_proj" for index in layers for each in "kv"]
        head = self.pretrained.take(named, "model.decoder.")
        for index in layers:
            own = self.pretrained.take(_BLOCK | _CROSS, f"model.decoder.layers.{index}.")
            head |= {f"decoder.layers.{index}.{name}": each for name, each in own.items()}
        tables = (weights[f"model.decoder.embed_{each}.weight"] for each in ("tokens", "positions"))
        return head | dict(zip(("decoder.embedding", "decoder.positions"), tables, strict=True))

    @property
    def _generation(self) -> dict[str, Any]:
        return self.pretrained.config | self.pretrained.settings("generation_config.json")

    def _saved_options(self) -> dict[str, Any]:
        """A model that was fine-tuned for one language, or to translate, may say so."""
        language = self._generation.get("language")
        return {
            "language": language and language.strip("<|>"),
            "translate": self._generation.get("task") == "translate",
        }

    def _task_state(self, config: Any) -> dict[str, Any]:
        tokenizer = self.pretrained.load("AutoTokenizer")
        generation = self._generation
        known, names = (
            tokenizer.get_vocab(),
            import_module("transformers.models.whisper.tokenization_whisper").LANGUAGES,
        )
        marks = {name: known[f"<|{each}|>"] for name, each in _MARKS.items()}
        languages = {code: [known[f"<|{code}|>"], name] for code, name in names.items() if f"<|{code}|>" in known}
        layers, heads = config.decoder_layers, config.decoder_attention_heads
        aligned = generation.get("alignment_heads") or [[layers, 0]]
        if any(layer >= layers for layer, _ in aligned):  # A distilled model may still list its teacher's.
            aligned = [[layer, head] for layer in range(layers // 2, layers) for head in range(heads)]
        shape = {"dim": config.d_model, "layers": layers, "heads": heads, "hidden": config.decoder_ffn_dim}
        shape |= {"vocabulary": config.vocab_size, "positions": config.max_target_positions, "aligned": aligned}
        plain = json.loads(tokenizer.backend_tokenizer.to_str()) | {"added_tokens": [], "post_processor": None}
        return {
            "shape": shape,
            "tokenizer": json.dumps(plain, separators=(",", ":"), ensure_ascii=False),
            "marks": marks | {"no_speech": marks["no_times"] - 1},  # It has two names.
            "languages": languages
            if generation.get("is_multilingual", config.vocab_size >= _FEWEST_MULTILINGUAL)
            else {},
            "banned": generation.get("suppress_tokens") or [],
            "banned_first": generation.get("begin_suppress_tokens") or [],
        }

    def original(
        self, modality: Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], Outputs]:
        model = self._model.to(device)

        def run(clips: Sequence[Any]) -> Outputs:
            """A recording of over 30 s is gone through in its own way, which needs its timestamps."""
            if not with_head:
                return Outputs(model.model.encoder(self._frames(clips).input_features)[0].unbind())
            is_long = any(len(samples) > WINDOW_S * rate_hz for samples, rate_hz in clips)
            frames = self._frames(clips, **({"truncation": False, "padding": "longest"} if is_long else {}))
            with quiet_transformers():
                written = model.generate(**frames, num_beams=1, do_sample=False, return_timestamps=is_long)
                texts = self._processor.batch_decode(written, skip_special_tokens=True)
            return Outputs([written.new_zeros(1)] * len(texts), [{"text": each.strip()} for each in texts])

        return run

    def _losses(self, decoded: Sequence[Any], ids: Sequence[int]) -> Tensor:
        given = torch.tensor(ids).expand(len(decoded), -1)
        logits = self._model(self._frames(decoded).input_features, decoder_input_ids=given[:, :-1]).logits
        return F.cross_entropy(logits.mT, given[:, 1:], reduction="none").mean(dim=1)

    def _frames(self, clips: Sequence[Any], **options: Any) -> Any:
        waves = [resampled(samples, rate_hz, RATE_HZ) for samples, rate_hz in clips]
        options |= {"sampling_rate": RATE_HZ, "return_tensors": "pt", "return_attention_mask": True}
        return self._processor.feature_extractor(waves, **options).to(self._model.device)

    @cached_property
    def _model(self) -> Any:
        return self.pretrained.load("AutoModelForSpeechSeq2Seq")

    @cached_property
    def _processor(self) -> Any:
        return self.pretrained.load("AutoProcessor")
