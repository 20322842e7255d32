"""Transcription and translation by Whisper's decoder."""

from collections.abc import Mapping, Sequence
from typing import Any, final

from rapidfuzz.distance import Levenshtein

import haltwise
from haltwise_asr.speech import SpeechTask
from haltwise_runtime.decoding.speech.normalisation import normalise
from haltwise_runtime.decoding.speech.spoken import as_scored, words_in
from haltwise_runtime.decoding.whisper import WhisperDecoder
from haltwise_runtime.policy import Request
from haltwise_runtime.writing.stack import DecoderShape, Memory, Stack, Target

_Answer = Mapping[str, Any]


@final
class WhisperTranscription(SpeechTask, haltwise.DecoderTask):
    """Text from speech, as Whisper writes it, with its language and times. It comes with `convert` or `--init`."""

    only_modality = "audio"
    Options = WhisperDecoder.Options
    adjustable = WhisperDecoder.adjustable
    _only_grows = True
    _words = staticmethod(words_in)

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        """Transcripts that are all in capitals, as LibriSpeech's are, only shout."""
        letters = [each for example in examples for each in str(example.target) if each.isalpha()]
        return {"shouts": all(map(str.isupper, letters))}

    def adopt(self, ours: _Answer, theirs: _Answer) -> _Answer:
        """Its tokens spell any text."""
        return {**theirs, **ours}

    def restore(self, state: Mapping[str, Any]) -> None:
        if "tokenizer" not in state:
            raise haltwise.HaltwiseError("the task 'whisper' needs a pretrained model: --init openai/whisper-tiny.")
        self._decoder, self._shouts = WhisperDecoder(self.options, state), state.get("shouts", False)

    @property
    def shape(self) -> DecoderShape:
        return self._decoder.shape

    def check(self, target: Any, sample: haltwise.Sample) -> str:
        text = normalise(target, lowercase=self._shouts, keep_punctuation=True)
        if not text:
            haltwise.notice("a transcript is empty, so its clip is taken to hold no speech.")
        return text

    def obstacle(self, target: str, sample: haltwise.Sample, stride: int) -> str | None:
        if len(self.encode(target, sample).ids) > self.shape.positions:
            return f"its transcript is longer than the {self.shape.positions} tokens that the decoder can write."
        return super().obstacle(target, sample, stride)

    def encode(self, target: str, sample: haltwise.Sample) -> Target:
        """Without `task.language`, each clip is in the language that the model hears in it."""
        tokens, language = self._decoder.tokens, self._decoder.language
        if not target:
            return Target([tokens.marks["start"], tokens.marks["no_speech"]])
        opening = tokens.opening(language or "en", translates=self.options.translate)
        ids = [*opening, *tokens.encode(target), tokens.marks["end"]][: self.shape.positions + 1]
        return Target(ids, () if language else list(tokens.languages.values()))

    def compose(self, stack: Stack, requests: Sequence[Request], memories: Sequence[Memory]) -> list[dict[str, Any]]:
        return self._decoder.compose(stack, requests, memories)

    def _going_on(self, answers: Sequence[_Answer]) -> Mapping[str, Any] | None:
        return self._decoder._going_on(answers)

    def join(self, answers: Sequence[_Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        return self._decoder.join(answers, spans)

    def _scored(self, answer: _Answer, target: str) -> tuple[str, str]:
        is_english = self.options.translate or answer.get("language", self._decoder.language or "en") == "en"
        return as_scored(answer["text"], is_english=is_english), as_scored(target, is_english=is_english)

    def risk(self, answer: _Answer, full: _Answer) -> float:
        return float(Levenshtein.normalized_distance(*map(words_in, self._scored(answer, full["text"]))))
