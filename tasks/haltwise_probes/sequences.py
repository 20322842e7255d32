"""Problems in which the order of the symbols matters."""

import random
from collections.abc import Sequence
from itertools import accumulate, permutations
from operator import xor
from typing import Literal, final

from haltwise_probes.forms import NAMES, Asked, Worked

_Permutation = tuple[int, ...]
_S5 = dict(zip(permutations(range(5)), NAMES, strict=False))
_GENERATORS = [(1, 0, 2, 3, 4), (1, 2, 3, 4, 0), (4, 0, 1, 2, 3), (0, 1, 2, 3, 4)]  # A swap, two turns, and rest.


class Spelt(Asked):
    """Its answers are too many to be labels."""

    class Options(Asked.Options):
        form: Literal["tags", "written", "steps"] = "written"
        """Answer with a tag for each symbol, the written answer, or written steps and then the answer."""


@final
class Parity(Asked):
    """Whether the number of ones is odd, which is also the difficulty. Tags and steps are the parities so far."""

    def work(self, length: int, generator: random.Random) -> Worked:
        bits = generator.choices((0, 1), k=length)
        so_far = list(accumulate(bits, xor))
        return Worked(_anchored(bits), so_far, _joined(so_far), so_far[-1], sum(bits))


@final
class S5(Asked):
    """The product of permutations of five things. Tags and steps are the products so far; difficulty is length."""

    class Options(Asked.Options):
        letters: Literal["generators", "all"] = "generators"
        """Words use a swap, a turn each way and the identity; or all 120 permutations."""

    options: Options

    def work(self, length: int, generator: random.Random) -> Worked:
        word = generator.choices(_GENERATORS if self.options.letters == "generators" else list(_S5), k=length)
        so_far = [_S5[each] for each in accumulate(word, _then)]
        return Worked(_anchored([_S5[each] for each in word]), so_far, _joined(so_far), so_far[-1], length)


@final
class Addition(Spelt):
    """Two numbers of `length` digits. Difficulty is the longest run of carries; steps are the digits, last first."""

    def work(self, length: int, generator: random.Random) -> Worked:
        first, second = (generator.choices(range(10), k=length) for _ in range(2))
        digits, run, longest = [], 0, 0
        for one, other in zip(reversed(first), reversed(second), strict=True):
            carry, digit = divmod(one + other + bool(run), 10)
            run = run + 1 if carry else 0
            digits.append(digit)
            longest = max(longest, run)
        digits.append(int(bool(run)))
        columns = [f"{one}:{other}" for one, other in zip([0, *first], [0, *second], strict=True)]
        symbols = columns if self.options.form == "tags" else [*map(str, first), "+", *map(str, second)]
        return Worked(symbols, digits[::-1], _joined(digits), _joined(digits[::-1]), longest)


@final
class Copy(Spelt):
    """Repeat the digits. Difficulty is length."""

    def work(self, length: int, generator: random.Random) -> Worked:
        digits = generator.choices(range(10), k=length)
        return Worked(_anchored(digits), digits, "", _joined(digits), length)


@final
class Reverse(Spelt):
    """Give the digits from last to first. Difficulty is length."""

    def work(self, length: int, generator: random.Random) -> Worked:
        digits = generator.choices(range(10), k=length)
        return Worked(_anchored(digits), digits[::-1], "", _joined(digits[::-1]), length)


def _then(first: _Permutation, second: _Permutation) -> _Permutation:
    return tuple(second[each] for each in first)


def _anchored(items: Sequence[object]) -> list[str]:
    """Rotary positions are relative, so the first symbol says that it is the first."""
    return [f"{items[0]}:^", *map(str, items[1:])]


def _joined(items: Sequence[object]) -> str:
    return "".join(map(str, items))
