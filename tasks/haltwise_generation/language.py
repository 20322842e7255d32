"""Language modelling."""

from collections.abc import Callable, Sequence
from typing import Any, final

import torch
from pydantic import Field
from torch import Tensor

import haltwise
from haltwise_generation.base import Answer, TextTask, likelihood, mean_of
from haltwise_generation.decoding import MOST_TOKENS, write
from haltwise_generation.head import Next, TokenHead
from haltwise_generation.prompt import text_of
from haltwise_generation.vocabulary import UNKNOWN, as_text


@final
class LanguageModel(TextTask):
    """Learns plain text, and continues a prompt. It is scored by its loss on text that it reads."""

    metric, higher_is_better = "loss", False
    only_modality, is_scored_by_writing = "prompt", False

    class Options(TextTask.Options):
        temperature: float = Field(default=0.8, ge=0)
        """0 always takes the likeliest token; above that, tokens are drawn."""
        max_tokens: int = Field(default=200, ge=1, le=MOST_TOKENS)
        """How many to write after a prompt."""
        reach: int = Field(default=96, ge=2)
        """How many tokens each one sees at a step. Well below a passage's length, it lets any length be read alike."""

    options: Options

    def head(self, dim: int) -> haltwise.Head:
        return TokenHead(dim, len(self.vocabulary.pieces), self.options.reach)

    def check(self, target: Any, sample: haltwise.Sample) -> str:
        if not target or as_text(target) != text_of(sample.values):
            raise haltwise.HaltwiseError("a language model learns from plain text. Give it a .txt file, or a folder.")
        return as_text(target)

    def encode(self, target: str, sample: haltwise.Sample) -> Tensor:
        return torch.tensor(self.vocabulary.encode(text_of(sample.values)))  # The same text, with any added noise.

    def decode(self, output: Next, batch: haltwise.Batch) -> list[dict[str, Any]]:
        texts = map(text_of, batch.values)
        return [
            {
                "text": "".join(choices),
                "tokens": self.vocabulary.spell(self.vocabulary.encode(text)),
                "_choices": choices,
            }
            for text, choices in zip(texts, self.choices(output), strict=True)
        ]

    def compose(
        self, head: TokenHead, continuation: haltwise.Continuation, samples: Sequence[haltwise.Sample]
    ) -> list[dict[str, Any]]:
        prompts, spell = [self.vocabulary.encode(text_of(each.values)) for each in samples], self.vocabulary.spell
        if any(UNKNOWN in each for each in prompts):
            haltwise.notice("a prompt has characters that the training text lacked, which the model cannot read.")
        texts = write(head, continuation, samples, prompts, self.options, most=self.options.max_tokens, may_end=False)
        return [
            {"text": "".join(spell(text)), "tokens": spell(prompt + text), "_choices": spell(text)}
            for prompt, text in zip(prompts, texts, strict=True)
        ]

    def metrics(self, answers: Sequence[Answer], targets: Sequence[str]) -> dict[str, float]:
        counts = [len(each["tokens"]) for each in answers]
        found = likelihood(answers, counts)
        return {**found, "nats_per_character": found["loss"] * sum(counts) / sum(map(len, targets))}

    def resampler(self, answers: Sequence[Answer], targets: Sequence[str]) -> Callable[[Sequence[int]], float]:
        return mean_of([each["_loss"] for each in answers], [len(each["tokens"]) for each in answers])

    def is_correct(self, answer: Answer, target: str) -> None:
        return None
