"""English as it is said, so that "Mr. Lee's got $20" and "mister lee's got twenty dollars" score as one."""

import re

from haltwise_runtime.decoding.speech.normalisation import normalise

_ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_SMALL = (*_ONES.split(), "seventeen", "eighteen", "nineteen")
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_POWERS = ((10**9, "billion"), (10**6, "million"), (1000, "thousand"), (100, "hundred"))
_ORDINALS = {"one": "first", "two": "second", "three": "third", "five": "fifth", "eight": "eighth", "nine": "ninth"}
_ORDINALS |= {"twelve": "twelfth"}
_CURRENCIES = {"$": "dollars", "\u20ac": "euros", "\u00a3": "pounds"}
_WORDS = {
    **{"mr": "mister", "mrs": "missus", "dr": "doctor", "st": "saint", "prof": "professor", "ok": "okay"},
    **{"won't": "will not", "can't": "can not", "cannot": "can not", "shan't": "shall not", "let's": "let us"},
    **{"gonna": "going to", "wanna": "want to", "gotta": "got to", "alright": "all right"},
    **{f"{each}'s": f"{each} is" for each in ("it", "he", "she", "that", "there", "here", "what", "who")},
    **dict.fromkeys(("uh", "um", "hmm", "mm", "mhm", "er"), ""),
}
_ENDINGS = {"n't": " not", "'re": " are", "'ll": " will", "'ve": " have", "'m": " am", "'d": " would"}
_ENDING = re.compile(rf"(?<=\w)({'|'.join(_ENDINGS)})$")
_NUMBER = re.compile(r"([$\u20ac\u00a3])?([0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+)(?:\.([0-9]+))?((?:st|nd|rd|th)\b|%)?")
_ASIDE = re.compile(r"\[[^\[\]]*\]|\([^()]*\)")  # As in "[music]".
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Burmese, Japanese and Chinese.


def words_in(text: str) -> list[str]:
    """In a script without spaces, each character counts as one."""
    return re.findall(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+", text)


def as_scored(transcript: object, *, is_english: bool) -> str:
    """Without case, punctuation or asides."""
    text = _ASIDE.sub(" ", normalise(transcript, lowercase=True, keep_punctuation=True))
    if not is_english:
        return normalise(text, lowercase=True, keep_punctuation=False)
    text = re.sub(r"(?<=[0-9]):00\b", "", re.sub(r"\b([ap])\.m\b", r"\1m", text)).replace("&", " and ")
    words = normalise(_NUMBER.sub(_said, text), lowercase=True, keep_punctuation=False).split()
    return " ".join(" ".join(_ENDING.sub(lambda end: _ENDINGS[end[0]], _WORDS.get(e, e)) for e in words).split())


def _said(number: re.Match[str]) -> str:
    currency, digits, decimals, suffix = number.groups()
    if re.fullmatch(r"1[1-9][0-9]{2}|20[1-9][0-9]", digits) and not (currency or decimals or suffix):  # A year.
        century, year = divmod(int(digits), 100)
        return f" {_cardinal(century)} {'oh ' * (0 < year < 10)}{_cardinal(year) if year else 'hundred'} "
    digits = digits.replace(",", "")
    words = _one_by_one(digits) if digits[0] == "0" or len(digits) > 12 else _cardinal(int(digits))
    words += f" point {_one_by_one(decimals)}" if decimals else ""
    if suffix and suffix != "%":
        before, _, last = words.rpartition(" ")
        words = f"{before} {_ORDINALS.get(last, re.sub('y$', 'ie', last) + 'th')}"
    return f" {words} {'percent' if suffix == '%' else _CURRENCIES.get(currency, '')} "


def _one_by_one(digits: str) -> str:
    return " ".join(_SMALL[int(each)] for each in digits)


def _cardinal(number: int) -> str:
    if number < len(_SMALL):
        return _SMALL[number]
    power, name = next((each for each in _POWERS if number >= each[0]), (10, ""))
    count, rest = divmod(number, power)
    leading = f"{_cardinal(count)} {name}" if name else _TENS[count - 2]
    return f"{leading} {_cardinal(rest)}" if rest else leading
