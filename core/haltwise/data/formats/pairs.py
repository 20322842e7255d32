"""Pairs of texts in a table, and queries with their passages."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from haltwise.data.formats.tables import Table, column_name
from haltwise.interfaces.reader import ReadRequest
from haltwise_runtime.cells import read_list
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import Example
from haltwise_runtime.pairs import Pair, as_pair, has_passages


def pair_columns(table: Table, request: ReadRequest) -> tuple[str, ...]:
    """Two, or none. Those that a trained model's config names come before the usual ones."""
    spelt = {name.replace(" ", "_"): name for name in table.columns if name != column_name(request.target_column or "")}
    wanted = ([column_name(name).replace(" ", "_") for name in names] for names in request.pair_columns)
    found = [(spelt[first], spelt[second]) for first, second in wanted if first in spelt and second in spelt]
    setting = "data.input_column=[FIRST,SECOND]"
    if len(found) > 1 and request.is_training:
        listed = ", and ".join(" with ".join(map(repr, each)) for each in found)
        raise HaltwiseError(f"{table.name}: several columns could be the pair: {listed}. Choose with {setting}.")
    if not found and request.needs_pairs:
        nearest = sorted(request.pair_columns, key=lambda names: spelt.keys().isdisjoint(names))
        names = ", or ".join(" and ".join(each) for each in nearest[:3])
        raise HaltwiseError(
            f"{table.name}: each input is two texts, in columns such as {names}, but its columns are "
            f"{', '.join(table.headers.values())[:200]}. Rename two{f', or set {setting}' * request.is_training}."
        )
    return found[0] if found else ()


def pair_in(cells: Mapping[str, str], columns: Sequence[str], request: ReadRequest) -> Pair:
    """For a ranking, the second cell may hold a list."""
    first, second = (cells[name] for name in columns)
    passages = read_list(second.strip()) if request.target_kind == "ranking" else None
    return (first, second) if passages is None else as_pair((first, passages)) or (first, passages)


def graded(source: Any, target: str | None, column: str | None) -> Any:
    """Beside a list of passages, only the column `relevant` holds indices. Any other has a label for each passage."""
    if target is None or column == "relevant" or not has_passages(source):
        return target
    if (labels := read_list(target)) is not None and len(labels) != len(source[1]):
        raise HaltwiseError(
            f"there are {len(labels)} labels for {len(source[1])} passages. Give one for each, "
            "or call the column 'relevant' if it holds indices."
        )
    return target if labels is None else dict(enumerate(labels))


def by_query(examples: Iterator[Example], request: ReadRequest) -> Iterator[Example]:
    """For a ranking, the rows that have one passage each and share their query are one example."""
    if request.target_kind != "ranking" or request.keeps_empty_rows:
        yield from examples
        return
    queries = defaultdict[tuple[str, str | None], list[Example]](list)
    for example in examples:
        if example.error or not isinstance(example.source[1], str):
            yield example
        else:
            queries[example.source[0].strip(), example.split].append(example)
    if len(queries) > 1 and 2 * sum(len(rows) == 1 for rows in queries.values()) > len(queries):
        first = next(iter(queries.values()))[0]
        raise HaltwiseError(f"{first.where}: most queries have a single passage, so there is nothing to rank.")
    for (query, _), rows in queries.items():
        labels = {index: each.target for index, each in enumerate(rows)} if request.needs_targets else None
        yield replace(rows[0], source=(query, [each.source[1] for each in rows]), target=labels)
