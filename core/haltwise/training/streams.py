"""Prepares each stream of a config, and joins them on one core."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext

from haltwise.config.layers import ALONE, Layers
from haltwise.data.discovery import DataSource
from haltwise.data.examples import located
from haltwise.deploy.bundle import share
from haltwise.errors import HaltwiseError, suggest
from haltwise.extension.registry import Registry
from haltwise.training.basis import Basis
from haltwise.training.origin import donors_of, with_core_of
from haltwise.training.preparation import Prepared, prepare


def prepare_streams(
    layers: Layers, data: DataSource, registry: Registry, like: Mapping[str, Basis] | None = None
) -> dict[str, Prepared]:
    sources, prepared = data_by_stream(layers.streams(), data), {}
    if like is not None and list(like) != list(sources):
        raise HaltwiseError(f"the run began with other streams: {', '.join(like) or 'a single one'}.")
    if ALONE not in sources and layers.given("fold", "blocks"):
        raise HaltwiseError("a joint model cannot be folded. Fold a model of one stream, and start from that.")
    with donors_of(layers.given("init"), registry) as donors:
        streams = (with_core_of(donors[0], layers) if donors else layers).streams()
        for name, its_layers in streams.items():  # A mistake in the last should not wait for the data of the first.
            with located(f"streams.{name}") if name else nullcontext():
                its_layers.resolve()
        for name, its_layers in streams.items():
            with located(f"stream {name}") if name else nullcontext():
                prepared[name] = prepare(
                    its_layers, sources[name], registry, donors, name, like[name] if like else None
                )
    share(each.bundle for each in prepared.values())
    for bundle in (each.bundle for each in prepared.values()):
        for weight in (weight for part in bundle.config.freeze for weight in bundle.network.part(part)):
            weight.requires_grad_(False)
    for each in prepared.values():
        parts = ("encoder", "core", "exits", "head", *["gate"] * each.objective.trains_gate)
        if not any(weight.requires_grad for part in parts for weight in each.bundle.network.part(part)):
            raise HaltwiseError("everything is frozen, so there is nothing to train. Take a part out of `freeze`.")
    return prepared


def data_by_stream(streams: Collection[str], data: DataSource) -> Mapping[str, DataSource]:
    if ALONE in streams:
        return {ALONE: data}
    given = data if isinstance(data, Mapping) else {}
    if unknown := [name for name in given if name not in streams]:
        raise HaltwiseError(
            f"there is no stream {unknown[0]!r}. {suggest(unknown[0], streams, listed_as='The streams')}"
        )
    if missing := [name for name in streams if name not in given]:
        raise HaltwiseError(
            f"this config is joint, and has no data for {' or '.join(missing)}. Give --data NAME=PATH once for each "
            f"stream, or leave one out with streams.{missing[0]}=null."
        )
    return given
