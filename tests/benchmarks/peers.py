"""Exports in int8 beside their source in ONNX Runtime.

Every row runs from decoded inputs to answers on the test split, in length-sorted batches. The rows take turns on
stretches of inputs, with a pause between them in which a runtime's threads stop spinning.

The source is exported with the attention operator, and again for ONNX Runtime's own transformer optimiser. Each then
goes through the stock dynamic quantiser, but for its convolutions. It gets our modality's preprocessing, or for text
the batched tokenizer, and stops at its logits. The peer is the fastest that is within a point of float32.
"""

import random
import time
from functools import partial

import numpy as np
import onnx
import onnxruntime
import torch
from harness import ratio
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from pretrained import classifier, imagenet_test, tagger
from racing import quality, timed_inputs

import haltwise
import haltwise_runtime
from haltwise.data.datasets import source_of
from haltwise.evaluation.scoring import run_depth
from haltwise.evaluation.timing import batches_of
from haltwise.inference.datasets import split_store
from haltwise_classification.tagging_head import Tags
from haltwise_runtime.policy import Outcome

STRETCH = {"text": 32, "image": 8}
HEADS = {"text": "AutoModelForTokenClassification", "image": "AutoModelForImageClassification"}
POINT = 0.01


def tagging_int8(harness):
    return beside_peer(harness, tagger(harness), "wikigold", harness.data / "wikigold", batches=9)


def vit_int8(harness):
    model = classifier(harness)
    return beside_peer(harness, model, "imagenet/validation", imagenet_test(harness, model), batches=4)


def export_of(harness, model, data):
    return harness.made(f"{model._folder.name}-int8", haltwise.export, model, data=harness.data / data, int8=True)


class Source(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


def preprocessing(loaded):
    if loaded.config.modality.name == "text":
        tokenizer = haltwise.Pretrained(loaded.source["model"]).load("AutoTokenizer").backend_tokenizer
        tokenizer.enable_padding()

        def tokenise(texts):
            found = tokenizer.encode_batch_fast(texts) if len(texts) > 1 else [tokenizer.encode(texts[0])]
            ids, masks = [each.ids for each in found], [each.attention_mask for each in found]
            return {"input_ids": np.array(ids), "attention_mask": np.array(masks)}

        return tokenise
    options = loaded.network.encoder.options
    mean, std = (255 * np.array(each, np.float32)[:, None, None] for each in (options.pixel_mean, options.pixel_std))

    def scale(images):
        pixels = np.stack([loaded.modality.read(each).values.numpy().transpose(2, 0, 1) for each in images])
        return {"pixel_values": np.ascontiguousarray((pixels - mean) / std)}

    return scale


def source_folder(harness, model):
    """With the source's graphs, and its tokenizer if it has one."""
    loaded, folder = model._loaded, harness.folder / f"{model._folder.name}-source"
    folder.mkdir(exist_ok=True)
    example = preprocessing(loaded)([loaded.modality.decode(each) for each in loaded.modality.toy_sources()[:2]])
    if is_text := "input_ids" in example:
        haltwise.Pretrained(loaded.source["model"]).load("AutoTokenizer").save_pretrained(folder)
    for name in ("attention", "optimiser"):
        exact, small = (folder / f"{name}-{each}.onnx" for each in ("float32", "int8"))
        if not small.exists():
            export_source(loaded, example, exact, is_fused=name == "attention")
            if name == "optimiser":
                fused = optimize_model(str(exact), "bert" if is_text else "vit", loaded.core.heads, loaded.core.dim)
                fused.save_model_to_file(str(exact))
            del (graph := onnx.load(exact)).graph.value_info[:]
            kinds = ["MatMul", "Gather"] + ["Attention", "EmbedLayerNormalization"] * (name == "optimiser")
            quantize_dynamic(graph, small, kinds, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    return folder


def export_source(loaded, example, path, *, is_fused):
    kind = HEADS[loaded.names["modality"]]
    model = haltwise.Pretrained(loaded.source["model"]).load(kind, attn_implementation="sdpa" if is_fused else "eager")
    module, inputs = Source(model, list(example)).eval(), tuple(map(torch.from_numpy, example.values()))
    axes = (0, 1) if "input_ids" in example else (0,)
    if is_fused:
        shapes = ((dict.fromkeys(axes, torch.export.Dim.AUTO),) * len(inputs),)
        options = {"opset_version": 23, "dynamic_shapes": shapes, "external_data": False}
    else:  # The optimiser knows the patterns of the older exporter.
        options = {"opset_version": 17, "dynamic_axes": {name: [*axes] for name in example}, "dynamo": False}
    torch.onnx.export(module, inputs, path, input_names=list(example), verbose=False, **options)


def in_session(path, prepare):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda decoded: session.run(None, prepare(decoded))[0]


def source_outcomes(loaded, run, store, decoded):
    """Its logits, decoded by our task."""
    found = {}
    for batch in batches_of(store, range(len(store)), 32):
        logits = torch.from_numpy(run([decoded[index] for index in batch]))
        output = Tags(logits, torch.ones(logits.shape[:2], dtype=torch.bool), 1) if logits.dim() == 3 else logits
        answers = loaded.task.decode(output, haltwise.Batch.of([store[index] for index in batch]))
        found |= {
            index: Outcome(each, [loaded.core.max_steps], [1], None) for index, each in zip(batch, answers, strict=True)
        }
    return [found[index] for index in range(len(store))]


def turns_of(runs, batches, inputs):
    """The seconds of each run on each stretch of so many `inputs`."""
    generator, seconds, stretch = random.Random(0), {name: [] for name in runs}, max(1, inputs // len(batches[0]))
    for start in range(0, len(batches), stretch):
        for name in generator.sample(list(runs), len(runs)):
            time.sleep(0.1)
            runs[name](batches[start][:1])  # Wakes its threads.
            started = time.perf_counter()
            for batch in batches[start : start + stretch]:
                runs[name](batch)
            seconds[name].append(time.perf_counter() - started)
    return seconds


def beside_peer(harness, model, fitting, data, batches):
    loaded, store = model._loaded, split_store(model, data, "test")
    store = store.part([index for index in range(len(store)) if isinstance(store[index], haltwise.Sample)])
    decoded, folder = [loaded.modality.decode(source_of(e)) for e in store.examples], export_of(harness, model, fitting)
    graphs = sorted(source_folder(harness, model).glob("*.onnx"))
    sources = {path.stem: in_session(path, preprocessing(loaded)) for path in graphs}
    export, exported = haltwise_runtime.load(folder, threads=torch.get_num_threads()), haltwise.load(folder)._loaded
    full = run_depth(loaded, store, loaded.halting.fixed(model.max_steps), 32, "Scoring")
    outcomes = {name: source_outcomes(loaded, run, store, decoded) for name, run in sources.items() if "int8" in name}
    outcomes["halting"] = run_depth(exported, store, exported.policy, 32, "Scoring")
    rows = {name: quality(loaded.task, outcomes.get(name, full), full, store.targets) for name in (*sources, "halting")}
    sound = [name for name in sources if rows[name]["difference"]["value"] >= -POINT]
    runs = {name: sources[name] for name in [name for name in sound if "int8" in name] or sound}
    runs |= {"halting": export.predict, "full": partial(export.predict, steps=model.max_steps)}
    speeds = {}
    for size, indices in timed_inputs(loaded, store, full, batches).items():
        given = [[decoded[index] for index in batch] for batch in batches_of(store, indices, size)]
        seconds = turns_of(runs, given, STRETCH[loaded.names["modality"]])
        peer = min(seconds.keys() & sound, key=lambda name: sum(seconds[name]))
        rows.setdefault("peer", rows[peer])
        speeds[size] = {
            "ms": {name: 1000 * sum(each) / len(indices) for name, each in (seconds | {"peer": seconds[peer]}).items()},
            "against": {key: ratio(seconds[name], seconds["halting"]) for key, name in (("peer", peer), ("full",) * 2)},
        }
    return {"metric": loaded.task.metric, "examples": len(store), "rows": rows, "speeds": speeds}
