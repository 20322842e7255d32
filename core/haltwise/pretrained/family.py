"""A family maps one kind of pretrained model onto our encoder, core and head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltwise.interfaces.modality import Modality
from haltwise.pretrained.hub import Pretrained
from haltwise_runtime.errors import HaltwiseError

Weights = Mapping[str, Tensor]
Layers = Mapping[str, str | Sequence[str]]  # By our name, the layer of theirs that fills it, or several to be stacked.
_ACTIVATIONS = {"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "relu": "relu"}


@final
@dataclass(frozen=True, kw_only=True)
class Conversion:
    """A pretrained model in our terms. Weights go by the names in our own modules."""

    settings: Mapping[str, Any]
    """A config, with `modality`, `encoder`, `core` and `task`. It may suggest an `optimizer` and `data` too."""
    state: Mapping[str, Any]
    """What the modality's `fit` would have returned."""
    encoder: Weights
    blocks: Sequence[Weights]
    """Each `TransformerBlock`'s."""
    read_out: Weights = field(default_factory=dict)
    """The last norm's, if norms come before their layers."""
    head: Weights = field(default_factory=dict)
    labels: Sequence[str] = ()
    """The names of the head's outputs."""
    task_state: Mapping[str, Any] | None = None
    """What the task's `fit` would have returned, where `labels` cannot say it."""
    policy: Mapping[str, Any] = field(default_factory=dict)
    """How it halts from the start, if it needs no training for that: a `threshold`, and perhaps a `retry`."""
    left_out: Sequence[str] = ()
    """What else the original's answers depend on. `convert` then refuses it, and `--init` takes the rest."""


@final
@dataclass(frozen=True)
class Outputs:
    """What the original gives for some inputs."""

    states: Sequence[Float[Tensor, "token dim"]]
    """For each, its tokens after the last layer and norm."""
    answers: Sequence[Mapping[str, Any]] = ()
    """Those of its head, in the task's form, if it was asked for them and can give them."""
    scores: Sequence[Float[Tensor, "*token output"]] = ()
    """For each, its head's log-probability of every label, for the input or for each token; or else its output."""
    labels: Sequence[str] = ()
    """Its own names for those labels, in its own order."""


class Family(ABC):
    """The first line of a subclass's docstring lists it among the supported models."""

    model_types: ClassVar[tuple[str, ...]] = ()
    """The values of `model_type` in a config.json that it takes."""
    _gives_way: ClassVar[bool] = False  # To a user's family for the same models, which may be older than it.

    def __init__(self, pretrained: Pretrained) -> None:
        self.pretrained = pretrained

    @classmethod
    def recognises(cls, pretrained: Pretrained) -> bool:
        return pretrained.config.get("model_type") in cls.model_types

    @classmethod
    def repository(cls, name: str) -> str | None:
        """Where the Hub keeps a model that its own library calls `name`."""
        return None

    @abstractmethod
    def convert(self) -> Conversion:
        """Raise `HaltwiseError` for a variant that does not fit."""

    @abstractmethod
    def original(
        self, modality: Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], Outputs]:
        """The model in its own library, at its fastest, for a batch of inputs that `modality` has decoded.

        `convert` checks the conversion against it, and `bench` times it.
        """

    def _losses(self, decoded: Sequence[Any], ids: Sequence[int]) -> Float[Tensor, " input"]:
        """Of a model with a decoder: its nats a token, when it is made to write these ids about each input."""
        raise HaltwiseError("its family cannot check a decoder.")

    def core_settings(self, **others: Any) -> dict[str, Any]:
        """The shape of the core, from a config of transformers."""
        config = self._config()
        if config.hidden_act not in _ACTIVATIONS:
            raise HaltwiseError(f"its activation is {config.hidden_act!r}; ours are {', '.join(_ACTIVATIONS)}.")
        return {
            "dim": config.hidden_size,
            "heads": config.num_attention_heads,
            "mlp_ratio": getattr(config, "mlp_ratio", None) or config.intermediate_size / config.hidden_size,
            "activation": _ACTIVATIONS[config.hidden_act],
            "norm_eps": config.layer_norm_eps,
            "max_steps": config.num_hidden_layers,
            **others,
        }

    def _config(self) -> Any:
        """With the names that BERT's has."""
        return self.pretrained.load("AutoConfig")

    def run(self, model: Any, **inputs: Any) -> tuple[Tensor, Tensor | None]:
        """The last states of a model of transformers, and its logits if it has a head."""
        states: list[Tensor] = []
        with model.base_model.register_forward_hook(lambda _, __, output: states.append(output[0])):
            output = model(
                **{name: each.to(model.device) if torch.is_tensor(each) else each for name, each in inputs.items()}
            )
        if hasattr(output, "start_logits"):
            return states[0], torch.stack([output.start_logits, output.end_logits], dim=2)
        return states[0], getattr(output, "logits", None)

    @staticmethod
    def best_labels(logits: Tensor, labels: Sequence[str]) -> list[dict[str, Any]]:
        scores, ids = logits.softmax(dim=1).max(dim=1)
        return [{"label": labels[n], "score": score} for n, score in zip(ids.tolist(), scores.tolist(), strict=True)]

    @staticmethod
    def distinct(labels: Sequence[str]) -> list[str]:
        """ImageNet has two classes called "crane". A name that is taken gets its number."""
        firsts = {label: index for index, label in reversed(list(enumerate(labels)))}
        return [label if firsts[label] == index else f"{label} ({index})" for index, label in enumerate(labels)]


def labels_of(model: Any) -> list[str]:
    """Of a model of transformers, as that library reads them."""
    return Family.distinct([str(model.config.id2label[index]) for index in range(model.config.num_labels)])


def labelled(states: Sequence[Tensor], logits: Tensor, labels: Sequence[str], task: str) -> Outputs:
    scores = F.logsigmoid(logits) if task == "multilabel" else logits.log_softmax(dim=-1)
    answers = Family.best_labels(logits, labels) if task == "classification" else ()
    return Outputs(states, answers, scores.unbind(), labels)
