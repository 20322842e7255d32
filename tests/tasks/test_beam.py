import gzip
import itertools
from collections import defaultdict

import pytest
import torch
from flashlight.lib.text.decoder.kenlm import KenLM
from flashlight.lib.text.dictionary import Dictionary

import haltwise
from haltwise_asr.head import Emissions
from haltwise_asr.task import Transcription
from haltwise_runtime.decoding.speech.ngrams import estimate_arpa
from haltwise_runtime.decoding.speech.transcript import collapse

TEXTS = ["ab ba", "ab ba", "ab ba", "bb", "a ab ba"]
UNITS = ["", " ", "a", "b"]


def decode(logs, **options):
    task = Transcription(Transcription.Options(units="characters", word_bonus=0, **options))
    task.restore(task.fit([haltwise.Example(None, text, "") for text in TEXTS]))
    batch = haltwise.Batch.of([haltwise.Sample(logs, haltwise.windows(len(logs), 4, "second", scale=0.1))])
    return task.decode(Emissions(logs[None], torch.tensor([len(logs)]), 1), batch)[0]


def spoken(*frames):
    """Each frame is a symbol ("_" is the blank), or a likelier and a less likely one."""
    rows = torch.full((len(frames), 4), 1e-4)
    for row, symbols in zip(rows, frames, strict=True):
        for symbol, chance in zip(symbols, (0.55, 0.45), strict=False):
            row["_ ab".index(symbol)] = chance
    return (rows / rows.sum(dim=1, keepdim=True)).log()


@pytest.mark.parametrize("seed", range(4))
def test_a_free_beam_finds_the_transcript_that_all_alignments_favour(seed):
    logs = torch.randn(5, 4, generator=torch.Generator().manual_seed(seed)).log_softmax(dim=1)
    chances = defaultdict(float)
    for path in itertools.product(range(4), repeat=5):
        chances["".join(each.text for each in collapse(path, UNITS))] += logs[range(5), path].sum().exp().item()
    assert decode(logs, beam=500)["text"].split() == max(chances, key=chances.get).split()


def test_a_lexicon_corrects_a_word_and_keeps_its_times(tmp_path):
    logs = spoken("_", " ", "a", "_", "ab", "_")
    assert decode(logs)["text"] == "aa"
    (tmp_path / "words.txt").write_text("AB  ey b iy\nzz\n", encoding="utf-16")
    with pytest.warns(haltwise.Notice, match="cannot spell, such as 'zz'"):
        answer = decode(logs, beam=8, lexicon=str(tmp_path / "words.txt"))
    assert answer["words"] == [{"word": "ab", "start": 0.1, "end": 0.5}]


def test_a_last_letter_may_be_held():
    assert decode(spoken(" ", "a", "b", "b", "b", " ", "b", "a", "a"), beam=8, lexicon="train")["text"] == "ab ba"


@pytest.mark.parametrize("model", ["train", "upper.arpa", "upper.arpa.gz"])
def test_a_language_model_prefers_the_likelier_neighbour(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    arpa = estimate_arpa(text.upper() for text in TEXTS).encode()
    (tmp_path / "upper.arpa").write_bytes(arpa)
    (tmp_path / "upper.arpa.gz").write_bytes(gzip.compress(arpa))
    logs = spoken(" ", "a", "b", " ", "b", "_", "ba")
    assert decode(logs, beam=8, lexicon="train")["text"] == "ab bb"
    assert decode(logs, beam=8, language_model=model)["text"] == "ab ba"


def test_the_estimated_ngrams_sum_to_one_in_kenlm(tmp_path):
    (tmp_path / "m.arpa").write_text(estimate_arpa(TEXTS))
    model = KenLM(str(tmp_path / "m.arpa"), Dictionary(["a", "ab", "ba", "bb", "</s>"]))
    state = model.start(False)
    for word in (1, 2, 3, 0, 0):
        assert sum(10 ** model.score(state, index)[1] for index in range(5)) == pytest.approx(1, abs=1e-3)
        state = model.score(state, word)[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"ab ba", "not an ARPA"), (b"\\data\\\n\\1-grams:\n-1\tab\n", "KenLM refuses")],
)
def test_a_bad_language_model_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "m.arpa").write_bytes(content)
    with pytest.raises(haltwise.HaltwiseError, match=f"m.arpa: .*{message}"):
        decode(spoken("a"), beam=4, language_model=str(tmp_path / "m.arpa"))
