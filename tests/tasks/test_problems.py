"""Each problem's answers, tags and difficulty, worked out again from its input alone."""

import random
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import shortest_path

from components import built_in
from haltwise import HaltwiseError

NAMES = [letter for letter in map(chr, range(600)) if letter.isalpha()]
draws = given(length=st.integers(4, 30), seed=st.integers(0, 10**6))


def drawn(name, length, seed, **options):
    problem = built_in("problems", name)
    case = problem(problem.Options(**options)).case(length, random.Random(seed))
    return case, [symbol.split(":") for symbol in case.input.split()]


@draws
def test_parity(length, seed):
    case, symbols = drawn("parity", length, seed)
    ones = np.cumsum([int(each[0]) for each in symbols])
    assert (case.target, case.difficulty) == (list(map(str, ones % 2)), ones[-1])


@draws
def test_addition(length, seed):
    case, _ = drawn("addition", length, seed)
    first, second = map(int, case.input.replace(" ", "").split("+"))
    assert int(case.target) == first + second
    carries = "".join(str((first % 10**n + second % 10**n) // 10**n) for n in range(1, length + 1))
    assert case.difficulty == max(map(len, carries.split("0")))
    assert drawn("addition", length, seed, form="tags")[0].target == list(case.target)
    assert drawn("addition", length, seed, form="steps")[0].target == f"{case.target[::-1]}={case.target}"


@draws
def test_copy_and_reverse(length, seed):
    case, symbols = drawn("copy", length, seed)
    assert case.target == "".join(each[0] for each in symbols) == drawn("reverse", length, seed)[0].target[::-1]
    assert len(case.target) == length


@draws
@pytest.mark.parametrize("letters", ["generators", "all"])
def test_s5_against_products_of_matrices(letters, length, seed):
    matrices = dict(zip(NAMES, (np.eye(5)[list(each)] for each in permutations(range(5))), strict=False))
    (case, symbols), product = drawn("s5", length, seed, letters=letters), np.eye(5)
    for symbol, tag in zip(symbols, case.target, strict=True):
        assert np.array_equal(product := product @ matrices[symbol[0]], matrices[tag])


def test_the_generators_reach_all_of_s5():
    assert len(set(drawn("s5", 5000, 0)[0].target)) == 120


@draws
@pytest.mark.parametrize("form", ["tags", "label"])
def test_recall(form, length, seed):
    case, symbols = drawn("recall", length, seed, form=form)
    values, asked = (
        {key: value for key, value in symbols if value != "?"},
        [key for key, value in symbols if value == "?"],
    )
    assert case.target == ([values[key] for key, _ in symbols] if form == "tags" else values[asked[0]])
    assert (len(symbols), case.difficulty) == (length, len(values))


@draws
def test_pointers(length, seed):
    def path(node, symbols):
        following, sign = next(each[1:3] for each in symbols if each[0] == node)
        rest = f"={following}" if following.isdigit() else path(following, symbols)
        return f"{node}{rest[:-1]}{int(rest[-1]) ^ (sign == '-')}"

    case, symbols = drawn("pointers", length, seed)
    paths = [path(each[0], symbols) for each in symbols]
    assert (len(symbols), case.target) == (length, [each[-1] for each in paths])
    assert max(map(len, paths)) - 3 == case.difficulty
    assert len({each[-3] for each in paths if len(each) - 3 == case.difficulty}) == 2
    case, symbols = drawn("pointers", length, seed, form="steps")
    walked, (steps, answer) = (
        path(next(each[0] for each in symbols if each[-1] == "?"), symbols),
        case.target.split("="),
    )
    assert f"{steps[::2]}={answer}" == walked
    flips = [each[2] == "-" for node in steps[:-2:2] for each in symbols if each[0] == node]
    assert list(map(int, steps[1::2])) == (np.cumsum([0, *flips]) % 2).tolist()


@draws
def test_connectivity_against_scipy(length, seed):
    (case, symbols), graph = drawn("connectivity", length, seed), np.zeros((48, 48))
    edges = [(NAMES.index(each[0]), NAMES.index(each[1])) for each in symbols]
    graph[tuple(zip(*edges, strict=True))] = 1
    source = next(edge[0] for edge, symbol in zip(edges, symbols, strict=True) if symbol[-1] == "^")
    hops = shortest_path(graph, directed=False, indices=source)
    assert case.target == [str(int(np.isfinite(hops[one]))) for one, _ in edges]
    assert case.difficulty == hops[np.isfinite(hops)].max()


def test_only_what_follows_written_steps_is_judged():
    parity = built_in("problems", "parity")
    problem = parity(parity.Options(form="steps"))
    case = problem.case(4, random.Random(0))
    right = case.target[-1]
    verdicts = [problem.is_solved({"text": text}, case) for text in (f"xx={right}", right, f"{case.target[:-1]}2")]
    assert verdicts == [True, False, False]


def test_too_few_names_are_refused():
    with pytest.raises(HaltwiseError, match="needs 49 names"):
        drawn("pointers", 49, 0)
