"""Problems on shuffled symbols that refer to one another by name. Their length is the number of symbols."""

import random
from typing import final

from pydantic import Field

import haltwise
from haltwise_probes.forms import NAMES, Asked, Worked

_ASKED = ":?"


class Named(Asked):
    class Options(Asked.Options):
        names: int = Field(default=48, ge=4, le=len(NAMES))
        """How many there are. A case draws its own, so a longer one has no name that training lacked."""

    options: Options

    def _names(self, count: int, generator: random.Random) -> list[str]:
        if count > self.options.names:
            raise haltwise.HaltwiseError(
                f"this length needs {count} names. Raise problem.names, or test shorter cases."
            )
        return generator.sample(NAMES[: self.options.names], count)

    def _shuffled(self, tagged: dict[str, object], generator: random.Random) -> tuple[list[str], list[object]]:
        symbols = generator.sample(list(tagged), len(tagged))
        return symbols, [tagged[each] for each in symbols]


@final
class Recall(Named):
    """Look up the value of a key: one, or with tags, every key. Difficulty is the number of pairs."""

    shortest = 2

    def work(self, length: int, generator: random.Random) -> Worked:
        asked = length // 2 if self.options.form == "tags" else 1
        keys = self._names(length - asked, generator)
        values = generator.choices(NAMES[: self.options.names], k=len(keys))
        tagged: dict[str, object] = {f"{key}:{value}": value for key, value in zip(keys, values, strict=True)}
        tagged |= {key + _ASKED: value for key, value in zip(keys[:asked], values, strict=False)}
        return Worked(*self._shuffled(tagged, generator), "", values[0], len(keys))


@final
class Pointers(Named):
    """Follow `node:next` to a root, which holds a bit. Difficulty is the most hops; steps are the nodes passed."""

    shortest = 4

    class Options(Named.Options):
        flips: bool = True
        """Each pointer also says whether it passes the bit on or turns it over, so that every hop matters."""

    options: Options

    def work(self, length: int, generator: random.Random) -> Worked:
        hops, chains, roots = _two_trees(self._names(length, generator), generator)
        bits = dict(zip((chain[0] for chain in chains), generator.sample((0, 1), 2), strict=True))
        path, tagged = chains[0][::-1], dict[str, object]()
        for node, (parent, _) in roots.items():
            is_flipped = self.options.flips and generator.random() < 0.5
            bits[node] = bits[parent or node] ^ is_flipped
            sign = (":-" if is_flipped else ":+") * self.options.flips
            mark = _ASKED * (node == path[0] and self.options.form != "tags")
            tagged[f"{node}:{parent or bits[node] ^ is_flipped}{sign}{mark}"] = bits[node]
        steps = "".join(f"{node}{bits[node] ^ bits[path[0]]}" for node in path)  # With whether it has flipped so far.
        return Worked(*self._shuffled(tagged, generator), steps, bits[path[0]], hops)


@final
class Connectivity(Named):
    """Whether an edge `one:other` is joined to the one marked `^`. Difficulty is the depth of the two trees."""

    shortest = 4

    def work(self, length: int, generator: random.Random) -> Worked:
        hops, chains, roots = _two_trees(self._names(length, generator), generator)
        source, path, tagged = chains[0][0], generator.choice(chains)[::-1], dict[str, object]()
        for node, (parent, root) in roots.items():  # A root's edge is a loop.
            mark = ":^" * (node == source) or _ASKED * (node == path[0] and self.options.form != "tags")
            tagged[":".join(generator.sample([node, parent or node], 2)) + mark] = int(root == source)
        return Worked(*self._shuffled(tagged, generator), "".join(path), int(path[-1] == source), hops)


def _two_trees(
    nodes: list[str], generator: random.Random
) -> tuple[int, list[list[str]], dict[str, tuple[str | None, str]]]:
    """The depth, each tree's longest path from its root, and each node's parent and root.

    The trees are equally deep, or the deeper could be answered by ruling out the other.
    """
    hops = generator.randint(1, len(nodes) // 2 - 1)
    chains = [nodes[: hops + 1], nodes[hops + 1 : 2 * hops + 2]]
    found = {node: (chain[at - 1] if at else None, chain[0]) for chain in chains for at, node in enumerate(chain)}
    depths = {node: at for chain in chains for at, node in enumerate(chain[:-1])}
    for node in nodes[2 * hops + 2 :]:
        parent = generator.choice(list(depths))
        found[node] = (parent, found[parent][1])
        if depths[parent] + 1 < hops:
            depths[node] = depths[parent] + 1
    return hops, chains, found
