"""Text from Whisper's decoder, with its language and its times."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, final

import numpy as np
from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.decoding.base import WritingDecoder
from haltwise_runtime.decoding.speech.alignment import Alignment
from haltwise_runtime.decoding.speech.subtitles import segments_of, text_of
from haltwise_runtime.decoding.speech.tokens import WhisperTokens
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.pipeline import Answer
from haltwise_runtime.policy import Request
from haltwise_runtime.writing.search import Hypothesis, Search
from haltwise_runtime.writing.stack import DecoderShape, Memory, Stack
from haltwise_runtime.writing.stores import Stores

_LONGEST_PROMPT = 10_000  # In characters.
_SILENT = ((0.7, 0.5), (0.5, 0.3), (0.2, 0.2))
"""Nobody speaks where the model gives that the first of a pair, and its tokens on average less than the second."""
_SURE_LANGUAGE, _TELLING_TOKENS = 0.5, 8
_LONGEST_UNHEARD_S = 2.0


class _Heard(NamedTuple):
    """What the decoder says of a window before it writes."""

    language: str
    sureness: float
    no_speech: float


@final
class WhisperDecoder(WritingDecoder):
    adjustable = ("language", "translate", "prompt", "word_times", "beam")
    _transcribes = _only_grows = True

    class Options(base.Options):
        language: str | None = None
        """A code such as `de`, or an English name. By default, or with `auto`, each recording's is detected."""
        translate: bool = False
        """Write English, whatever is spoken."""
        prompt: str = Field(default="", max_length=_LONGEST_PROMPT)
        """Names and terms to spell as they are here. Every window is given them."""
        word_times: bool = True
        """If not, `words` is empty."""
        beam: int = Field(default=0, ge=0, le=16)
        """The width of beam search; 0 decodes greedily."""

    options: Options

    def __init__(self, options: Options, state: Mapping[str, Any]) -> None:
        super().__init__(options, state)
        self.tokens, self.shape = WhisperTokens(state), DecoderShape(**state["shape"])
        named = (options.language != "auto" and options.language) or (None if self.tokens.languages else "en")
        self.language = named and self.tokens.code_of(named)
        if options.translate and not self.tokens.languages:
            raise HaltwiseError("this model knows only English, so it cannot translate. Use one without `.en`.")
        marks, prompt, room = self.tokens.marks, self.tokens.encode(options.prompt), self.shape.positions // 2 - 1
        if len(prompt) > room:
            notice(f"the prompt has {len(prompt)} tokens, and only its last {room} are used.")
        self._prompt = [marks["previous"], *prompt[-room:]] if prompt else []
        banned: Any = np.append(state["banned"], np.arange(marks["end"] + 1, self.shape.vocabulary)).astype(np.int64)
        limits: Any = {"limit": self.shape.positions, "beams": max(options.beam, 1)}
        self._search = Search(end=marks["end"], banned=banned, banned_first=state["banned_first"], **limits)

    def compose(self, stack: Stack, requests: Sequence[Request], memories: Sequence[Memory]) -> list[dict[str, Any]]:
        stores, are_guarded = Stores(stack, memories), list(map(_is_guarded, requests))
        heard = list(map(self._heard, stores.add(np.full((len(requests), 1, 1), self.tokens.marks["start"]))[0][:, 0]))
        prefixes = [self._prompt + self.tokens.opening(e.language, translates=self.options.translate) for e in heard]
        stores.length = 0 if self._prompt else 1  # A prompt would sway the choice of language, so it comes only now.
        found = dict.fromkeys(range(len(requests)), Hypothesis())
        if speaking := [n for n, each in enumerate(requests) if not (are_guarded[n] and each.sample.is_blank)]:
            stores.keep({index: [0] for index in speaking})
            found |= self._search.run(stores, np.array(prefixes)[stores.inputs, stores.length :], are_guarded)
        return list(map(self._answer, requests, memories, heard, found.values()))

    def _heard(self, logs: Any) -> _Heard:
        no_speech = math.exp(logs[self.tokens.marks["no_speech"]])
        if self.language:
            return _Heard(self.language, 1.0, no_speech)
        own = logs[list(self.tokens.languages.values())]
        return _Heard(list(self.tokens.languages)[own.argmax()], float(1 / np.exp(own - own.max()).sum()), no_speech)

    def _answer(self, request: Request, memory: Memory, heard: _Heard, found: Hypothesis) -> dict[str, Any]:
        sureness, words, has_gap = 0.0 if found.is_stuck else math.exp(found.mean_log), [], found.is_stuck
        bars = _SILENT[:2] if found.is_stuck else _SILENT
        if _is_guarded(request) and any(heard.no_speech > least and sureness < most for least, most in bars):
            sureness, found, has_gap = float(not found.is_stuck), Hypothesis(), False  # A loop earns a second pass.
        if found.ids:
            alignment = Alignment(found.alignment, memory.counts, request.sample)
            words = alignment.timed(self.tokens.words(found.ids, "en" if self.options.translate else heard.language))
            has_gap |= alignment.unheard_s > _LONGEST_UNHEARD_S
        details: dict[str, Any] = {"avg_logprob": found.mean_log, "no_speech_prob": heard.no_speech}
        details["seek"] = round(100 * request.sample.segments._span[0])
        timed = ({"word": text.strip(), "start": round(start, 3), "end": round(end, 3)} for text, start, end in words)
        return {
            "text": text_of(words),
            "words": list(timed) if self.options.word_times else [],
            "language": heard.language,
            "segments": (segments := segments_of(words)),
            "_details": [details | {"tokens": self.tokens.encode(each["text"])} for each in segments],
            "_language_name": self.tokens.names[heard.language],
            "_spaced": "".join(each.text for each in words),
            "_lead": sureness,
            "_tokens": len(found.ids),
            "_gap": has_gap and _is_guarded(request),
            "_tells_language": heard.sureness > _SURE_LANGUAGE and len(found.ids) >= _TELLING_TOKENS,
        }

    def _going_on(self, answers: Sequence[Answer]) -> Mapping[str, Any] | None:
        """The first window that is sure of its language sets that of the rest."""
        sure = [each["language"] for each in answers if each["_tells_language"]]
        return {} if self.language else {"language": sure[0]} if sure else None

    def join(self, answers: Sequence[Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        """The windows do not overlap."""
        telling = max(answers, key=lambda each: (each["_tells_language"], bool(each["text"])))
        lists = {key: [one for each in answers for one in each[key]] for key in ("words", "segments", "_details")}
        text, tokens = "".join(each["_spaced"] for each in answers), sum(each["_tokens"] for each in answers)
        lead = min(each["_lead"] for each in answers)
        return {**telling, **lists, "text": text.strip(), "_spaced": text, "_tokens": tokens, "_lead": lead}

    def summarise(self, answer: Answer) -> list[str]:
        return [answer["text"]]


def _is_guarded(request: Request) -> bool:
    """Against loops, gaps and invented text: always, unless the source's own answers are asked for."""
    return request.policy.threshold != 1 or request.first_pass is not None
