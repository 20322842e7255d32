"""Beam search, by flashlight-text, with KenLM for n-gram models."""

import gzip
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.decoding.speech.ngrams import UNKNOWN, arpa_words
from haltwise_runtime.decoding.speech.transcript import Emitted, collapse
from haltwise_runtime.decoding.speech.vocabulary import BLANK, Vocabulary
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.textfiles import read_text

try:
    from flashlight.lib.text import decoder as flashlight
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary
except ImportError as error:
    raise HaltwiseError(
        "beam search needs flashlight-text, which is the `beam` extra: pip install flashlight-text."
    ) from error

TRAIN = "train"
_UNITS_A_FRAME = 32
_PRUNED_NATS = 30.0


@final
class Beam:
    def __init__(
        self, options: Any, state: Mapping[str, Any], vocabulary: Vocabulary, normalise: Callable[[str], str]
    ) -> None:
        self._units = vocabulary.units
        shared = {
            "beam_size": options.beam,
            "beam_size_token": min(_UNITS_A_FRAME, len(self._units)),
            "beam_threshold": _PRUNED_NATS,
            "lm_weight": options.lm_weight * math.log(10),  # KenLM's scores are decimal logarithms.
            "sil_score": 0.0,
            "log_add": True,
            "criterion_type": flashlight.CriterionType.CTC,
        }
        # The decoder holds no reference to the model or the trie, so they are kept here.
        self._model, self._words = flashlight.ZeroLM(), list[str]()
        if options.lexicon is None and options.language_model is None:
            free = flashlight.LexiconFreeDecoderOptions(**shared)
            self._decoder = flashlight.LexiconFreeDecoder(free, self._model, BLANK, BLANK, [])
            return

        with tempfile.TemporaryDirectory() as folder:
            arpa = _plain_arpa(options.language_model, state, Path(folder, "words.arpa"))
            # An n-gram model may spell its words otherwise, such as in capitals.
            in_model = {normalise(word): word for word in reversed(arpa_words(arpa))} if arpa else {}
            listed = in_model if options.lexicon is None else map(normalise, _lexicon(options.lexicon, state))
            self._words = _spellable(sorted(set(listed)), vocabulary)
            if arpa is not None:
                self._model = _load_model(arpa, [in_model.get(word, word) for word in self._words], options)
        self._trie, opening = flashlight.Trie(len(self._units), BLANK), self._model.start(False)
        for index, word in enumerate(self._words):
            self._trie.insert(vocabulary.encode(word), index, self._model.score(opening, index)[1])
        self._trie.smear(flashlight.SmearingMode.MAX)
        bound = flashlight.LexiconDecoderOptions(**shared, word_score=options.word_bonus, unk_score=-math.inf)
        unknown = len(self._words)
        self._decoder = flashlight.LexiconDecoder(bound, self._trie, self._model, BLANK, BLANK, unknown, [], False)

    def search(self, logs: NDArray[Any]) -> list[Emitted]:
        """The best transcript, with its stretches in frames."""
        if not self._words:
            return collapse(self._best(logs).tokens[1:-1], self._units)
        # The lexicon decoder cannot hold a word's last unit over several frames, so each held unit becomes one frame.
        runs = _runs(logs.argmax(axis=1).tolist())
        strength = logs.max(axis=1).tolist()
        best = self._best(logs[[max(run, key=strength.__getitem__) for run in runs]])
        emitted, start = [], None
        for run, unit, word in zip(runs, best.tokens[1:-1], best.words[1:-1], strict=True):
            start = run.start if start is None and unit != BLANK else start
            if word >= 0 and start is not None:
                emitted.append(Emitted(f" {self._words[word]}", start, run.stop))
                start = None
        return emitted

    def _best(self, logs: NDArray[Any]) -> Any:
        logs = np.ascontiguousarray(logs, np.float32)
        return max(self._decoder.decode(logs.ctypes.data, *logs.shape), key=lambda result: result.score)


def _runs(path: Sequence[int]) -> list[range]:
    """Each run of one unit, and each blank frame alone."""
    groups = groupby(range(len(path)), key=lambda frame: -1 - frame if path[frame] == BLANK else path[frame])
    return [range(frames[0], frames[-1] + 1) for frames in (list(group) for _, group in groups)]


def _lexicon(name: str, state: Mapping[str, Any]) -> list[str]:
    """A file has a word on each line. What follows the word, such as a pronunciation or a count, is passed over."""
    if name == TRAIN:
        if not state["words"]:
            raise HaltwiseError("this model was converted, and holds no training words. Name a file of words.")
        return list(state["words"])
    return [word for line in read_text(Path(name).expanduser()).split("\n") for word in line.split()[:1]]


def _spellable(words: Sequence[str], vocabulary: Vocabulary) -> list[str]:
    kept = [word for word in words if word and " " not in word and vocabulary.characters.issuperset(word)]
    if not kept:
        raise HaltwiseError("the model can spell no word of the lexicon or language model. Check its script.")
    if lost := set(words) - {"", *kept}:
        notice(f"the beam drops {len(lost):,} word(s) that the model cannot spell, such as {min(lost)!r}.")
    return kept


def _plain_arpa(name: str | None, state: Mapping[str, Any], scratch: Path) -> Path | None:
    """A file that KenLM can read, written to `scratch` if need be."""
    if name is None:
        return None
    if name == TRAIN:
        if state["ngrams"] is None:
            raise HaltwiseError(
                "this model holds no n-grams. Train with task.language_model=train, or name an ARPA file."
            )
        scratch.write_bytes(state["ngrams"].encode())
        return scratch
    path = Path(name).expanduser()
    arpa_words(path)  # Names the user's own file, if it is at fault.
    if path.suffix != ".gz":
        return path
    with gzip.open(path) as packed, scratch.open("wb") as unpacked:
        shutil.copyfileobj(packed, unpacked)
    return scratch


def _load_model(arpa: Path, words: Sequence[str], options: Any) -> Any:
    terminal = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)  # KenLM prints advice and a bar there, and has no switch for them.
        return KenLM(str(arpa), Dictionary([*words, UNKNOWN]))
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise HaltwiseError(f"{options.language_model}: KenLM refuses this model: {cause}") from error
    finally:
        os.dup2(terminal, 2)
        os.close(terminal)
