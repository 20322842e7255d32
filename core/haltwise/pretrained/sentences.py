"""What sentence-transformers does before and after its Transformer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

from haltwise.pretrained.hub import Pretrained
from haltwise_runtime.errors import notice
from haltwise_runtime.textfiles import read_text

_MODULES = "modules.json"
# Older versions have a flag for each mode, and join them in this order.
_FLAGS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_POOLING = {"mean": "mean", "cls": "first", "cls+mean": "first+mean", "mean_sqrt_len": "mean"}  # As unit vectors.


@final
@dataclass(frozen=True, kw_only=True)
class SentenceSettings:
    pooling: str = "mean"
    max_tokens: int | None = None
    prompt: str = ""
    lowercase: bool = False
    left_out: Sequence[str] = ()


def read_sentence_settings(pretrained: Pretrained) -> SentenceSettings:
    if pretrained.may_lack(_MODULES):
        notice(
            f"the Hub cannot be reached, and its cache lacks the {_MODULES} of {pretrained.name}. If that is a model "
            "of sentence-transformers, its pooling, prompt and length limit are left out. Convert it once online."
        )
    listed = json.loads(read_text(path)) if (path := pretrained.folder / _MODULES).is_file() else []
    modules = {each["type"].rpartition(".")[2]: each["path"] for each in listed}
    pooler = pretrained.settings(f"{modules.get('Pooling', '1_Pooling')}/config.json")
    model, reader = (pretrained.settings(f"{n}.json") for n in ("config_sentence_transformers", "sentence_bert_config"))
    modes = pooler.get("pooling_mode") or [each for each in _FLAGS if pooler.get(f"pooling_mode_{each}")] or "mean"
    mode = (modes if isinstance(modes, str) else "+".join(modes)).replace("_tokens", "").replace("_token", "")
    prompt = (model.get("prompts") or {}).get(model.get("default_prompt_name")) or ""
    departures = {
        f"pooling by {mode}": mode not in _POOLING,
        "pooling that skips the prompt": prompt and not pooler.get("include_prompt", True),
        "truncate_dim": model.get("truncate_dim"),
        **{f"{name} layer": name not in ("Transformer", "Pooling", "Normalize") for name in modules},
    }
    tokenizer = pretrained.settings("tokenizer_config.json") if modules else {}  # Newer versions keep the limit there.
    return SentenceSettings(
        pooling=_POOLING.get(mode, "mean"),
        max_tokens=reader.get("max_seq_length") or tokenizer.get("model_max_length"),
        prompt=prompt,
        lowercase=bool(reader.get("do_lower_case")),
        left_out=[name for name, applies in departures.items() if applies],
    )


def cross_encoder_activation(pretrained: Pretrained) -> str | None:
    """What `CrossEncoder` puts after a model's output, if its files name that. By default it is a sigmoid."""
    named: str | None = (
        pretrained.settings("config_sentence_transformers.json").get("activation_fn")
        or (pretrained.config.get("sentence_transformers") or {}).get("activation_fn")
        or pretrained.config.get("sbert_ce_default_activation_function")
    )
    return named
