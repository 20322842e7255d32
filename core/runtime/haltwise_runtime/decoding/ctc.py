"""Text from a CTC head, with a time for each word."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, final

from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.decoding.base import Decoder, Output
from haltwise_runtime.decoding.speech.normalisation import Spelling, normalise
from haltwise_runtime.decoding.speech.transcript import Emitted, as_answer, collapse, join
from haltwise_runtime.decoding.speech.vocabulary import Vocabulary
from haltwise_runtime.errors import notice
from haltwise_runtime.pipeline import Answer


@final
class CtcDecoder(Decoder):
    adjustable = ("beam", "lexicon", "language_model", "lm_weight", "word_bonus")
    _transcribes = True

    class Options(base.Options):
        lowercase: bool = True
        """Fold case, in training and in scoring."""
        capitals: bool = False
        """Fold it to capitals, as some pretrained models write."""
        keep_punctuation: bool = False
        """If not, it becomes space, except for an apostrophe inside a word."""
        beam: int = Field(default=0, ge=0, le=10_000)
        """The width of beam search; 0 decodes greedily."""
        lexicon: str | None = None
        """The only words that the beam may emit: a file with one on each line, or `train` for those of training."""
        language_model: str | None = None
        """A word n-gram model for the beam: an ARPA file, or `train` to estimate one from the training transcripts."""
        lm_weight: float = Field(default=0.5, ge=0)
        """On the language model's log-probability."""
        word_bonus: float = 1.0
        """Nats added for each word, where the beam has a lexicon or a language model."""

    def __init__(self, options: Options, state: Mapping[str, Any]) -> None:
        super().__init__(options, state)
        self.vocabulary, self._beam = Vocabulary(state), None
        self.spelling: Spelling = state.get("spelling", "nfkc")
        if options.beam:
            from haltwise_runtime.decoding.speech.beam import Beam

            self._beam = Beam(options, state, self.vocabulary, partial(spelt, options, self.spelling))
        elif options.lexicon or options.language_model not in (None, "train"):  # That one is stored for later.
            notice("a lexicon or language model is used only by beam search. Set task.beam, such as to 32.")

    def decode(self, output: Output) -> list[dict[str, Any]]:
        (logs, lengths), answers = output.arrays, []
        paths = logs.argmax(axis=2).tolist()
        for index, (length, segments) in enumerate(zip(lengths.tolist(), output.segments, strict=True)):
            if output.is_blank[index]:
                emitted = []
            elif self._beam is None:
                emitted = collapse(paths[index][:length], self.vocabulary.units)
            else:
                emitted = self._beam.search(logs[index, :length])
            (first, *_), (last, *_) = segments.bounds
            frame = output.stride * (last - first) / segments.ids.shape[-1]
            timed = [
                Emitted(text, first + start * frame, min(first + end * frame, last)) for text, start, end in emitted
            ]
            answers.append(as_answer(timed))
        return answers

    def joins_for(self, modality: Any) -> bool:
        return True

    def join(self, answers: Sequence[Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        return as_answer(join([answer["_emitted"] for answer in answers], spans))

    def summarise(self, answer: Answer) -> list[str]:
        return [answer["text"]]


def spelt(options: CtcDecoder.Options, spelling: Spelling, text: object) -> str:
    folds = {name: getattr(options, name) for name in ("lowercase", "keep_punctuation", "capitals")}
    return normalise(text, spelling=spelling, **folds)
