"""From a model to its graphs, in float32 and in int8."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, final

import torch
from onnx import ModelProto
from torch.utils.flop_counter import FlopCounterMode

from haltwise.exporting.graphs import decoder_graph, encoder_graph, traced_stages
from haltwise.exporting.int8 import Quantiser
from haltwise.exporting.joining import whole_graphs
from haltwise.exporting.stages import Traits, stages_of
from haltwise.inference.graphs import Graphs
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.decoding import DecoderHead
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Batch, Sample, scaled
from haltwise_runtime.engine.driver import Driver
from haltwise_runtime.engine.sessions import Sessions
from haltwise_runtime.errors import HaltwiseError

Layer = tuple[int, int]
"""A variant of the step, and one of its products."""
_LIGHT_SHARE = 0.1


class Built(NamedTuple):
    loaded: LoadedModel  # It runs in these graphs.
    files: dict[str, bytes]


@final
class Traced:
    def __init__(self, loaded: LoadedModel, example: Sample, *, is_fixed: bool) -> None:
        """`is_fixed` says that every input has the example's shape."""
        network, policy, is_gated = loaded.network, loaded.halting, loaded.calibration.threshold is not None
        with torch.no_grad():
            tokens = network.encoder(Batch.of([example]))
        traits = Traits(
            stride=tokens.stride,
            axes=tokens.positions.shape[2],
            is_gated=is_gated,
            has_is_read=tokens.is_read is not None,
            merges="merge" in (policy.store, loaded.core.store),
            retries=policy.retry is not None and not network.head._is_decoder,
        )
        scales = dict.fromkeys([1.0, policy.scale, loaded.calibration.scale] if is_fixed else [1.0])
        examples, (stages, manifest) = [scaled(example, each) for each in scales], stages_of(network, traits)
        self._variants = {"encoder": [encoder_graph(network.encoder, each, is_fixed=is_fixed) for each in examples]}
        self._variants |= traced_stages(stages, manifest)
        shapes = [tuple(each.values.shape) for each in examples] if len(examples) > 1 else []
        facts: dict[str, Any] = {"is_fused": True, "shapes": shapes}
        if isinstance(network.head, DecoderHead):
            self._variants["decoder"], facts["decoder"] = [decoder_graph(network.head.decoder)], network.head.shape
        else:
            facts["is_step_heavy"] = _share_beside_step(network, example) < _LIGHT_SHARE
        self._manifest = manifest.model_copy(update=facts)
        self._loaded = loaded

    @cached_property
    def steps(self) -> list[Quantiser]:
        return list(map(Quantiser, self._variants["step"]))

    @property
    def layers(self) -> dict[Layer, int]:
        """Those that can be in int8, and the weights of each."""
        return {(n, index): size for n, each in enumerate(self.steps) for index, size in each.products.items()}

    def in_float32(self) -> Built:
        return self._built(self._variants, "float32")

    def in_int8(self, kept: Collection[Layer] = ()) -> Built:
        """But for the layers that are `kept` in float32."""
        steps = [
            e.rewritten([n for n in e.products if (variant, n) not in kept]) for variant, e in enumerate(self.steps)
        ]
        encoders = [each.rewritten(each.tables) for each in map(Quantiser, self._variants["encoder"])]
        return self._built(self._variants | {"encoder": encoders, "step": steps} | self._writing_in_int8, "int8")

    @cached_property
    def _writing_in_int8(self) -> dict[str, list[ModelProto]]:
        """A decoder is most of its model's weights, and reads them all for each token."""
        stages = ("head", "decoder") if "decoder" in self._variants else ()
        return {
            name: [each.rewritten([*each.products, *each.tables]) for each in map(Quantiser, self._variants[name])]
            for name in stages
        }

    def _built(self, variants: Mapping[str, Sequence[ModelProto]], precision: str) -> Built:
        graphs, core = whole_graphs(variants), self._loaded.network.core
        sums = {name: zlib.crc32(content) for name, content in graphs.items()}
        manifest = self._manifest.model_copy(update={"crc32": sums, "precision": precision})
        step_weights = core.step_embedding.project.weight.numpy(force=True) if core.options.step_embedding else None
        try:
            driver = Driver(Sessions(graphs, manifest, torch.get_num_threads()), core.options, step_weights)
        except Exception as error:
            raise HaltwiseError(f"ONNX Runtime cannot load its graphs: {str(error)[:300]}") from error
        loaded = replace(self._loaded, graphs=Graphs(driver, self._loaded.network))
        return Built(loaded, {f"{name}.onnx": content for name, content in graphs.items()})


@torch.no_grad()
def _share_beside_step(network: Network, example: Sample) -> float:
    """The arithmetic of the encoder, an exit and the head, over a step's."""
    with FlopCounterMode(display=False) as counter:
        state = network.core.start(network.encoder(Batch.of([example])))
        before, state = counter.get_total_flops(), network.core.step(state)
        step = counter.get_total_flops() - before
        network.head(network.core.finish(state))
    return float(counter.get_total_flops() - step) / max(step, 1)
