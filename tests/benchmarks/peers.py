"""Exports in haltwise-runtime beside their source in ONNX Runtime, in float32 and in int8, all in one run.

Run on an idle machine: python tests/benchmarks/peers.py MODEL DATA EXPORT... [--batch-size 32 1]

Every row runs from decoded inputs to answers on the test split, in length-sorted batches. The rows take turns on
stretches of inputs, with a pause between them in which a runtime's threads stop spinning.

The source is exported with the attention operator, and again for ONNX Runtime's own transformer optimiser. Each then
goes through the stock dynamic quantiser, but for its convolutions. It gets our modality's preprocessing, or for text
the batched tokenizer, and stops at its logits. The peer is the fastest that is within a point of float32. Where the
model was fine-tuned, the source has other weights and no head: then all are timed, and none is scored.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

import haltwise
import haltwise_runtime
from haltwise.data.datasets import source_of
from haltwise.evaluation.scoring import paired_interval, run_depth, score
from haltwise.evaluation.timing import batches_of
from haltwise.inference.datasets import split_store
from haltwise_classification.tagging_head import Tags
from haltwise_runtime.policy import Outcome

STRETCH = {"text": 128, "image": 16}
HEADS = {
    (True, "text"): "AutoModelForTokenClassification",
    (False, "text"): "AutoModelForSequenceClassification",
    (False, "image"): "AutoModelForImageClassification",
}
POINT = 0.01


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


def source_files(loaded, example, folder, has_head):
    """By name. Those that the folder has are used again."""
    for name in ("attention operator", "optimiser"):
        exact, small = (folder / f"{name.split()[0]}-{each}.onnx" for each in ("float32", "int8"))
        if not small.exists():
            export_source(loaded, example, exact, has_head, is_fused=name != "optimiser")
            if name == "optimiser":
                kind = "bert" if "input_ids" in example else "vit"
                fused = optimize_model(str(exact), kind, loaded.core.heads, loaded.core.dim)
                fused.save_model_to_file(str(exact))
                print("fused:", {op: count for op, count in fused.get_fused_operator_statistics().items() if count})
            del (graph := onnx.load(exact)).graph.value_info[:]
            kinds = ["MatMul", "Gather"] + ["Attention", "EmbedLayerNormalization"] * (name == "optimiser")
            quantize_dynamic(graph, small, kinds, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
        yield from ((f"source, {name}, float32", exact), (f"source, {name}, int8", small))


def export_source(loaded, example, path, has_head, *, is_fused):
    kind = HEADS[loaded.names["task"] == "tagging", loaded.names["modality"]] if has_head else "AutoModel"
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


def shown_gap(name, task, found, full, targets):
    """It prints the metric, its gap to full depth's, the agreement and the steps."""
    gap, scores = paired_interval(task, found, full, targets), score(task, found, targets)
    agreement = task.agreement(*([each.answer for each in side] for side in (found, full)))
    quality = "{:.4f} | {value:+.4f} ({low:+.4f}, {high:+.4f})".format(scores["metrics"][task.metric], **gap)
    print(f"| {name} | {quality} | {agreement:.3f} | {scores['mean_steps']:.2f} |", flush=True)
    return gap["value"]


def seconds_of(runs, batches, rounds, inputs):
    generator, seconds, stretch = random.Random(0), dict.fromkeys(runs, 0.0), max(1, inputs // len(batches[0]))
    for start in range(0, len(batches), stretch):
        taken = {name: [] for name in runs}
        for name in (name for _ in range(rounds) for name in generator.sample(list(runs), len(runs))):
            time.sleep(0.1)
            runs[name](batches[start][:1])  # Wakes its threads.
            started = time.perf_counter()
            for batch in batches[start : start + stretch]:
                runs[name](batch)
            taken[name].append(time.perf_counter() - started)
        seconds = {name: total + statistics.median(taken[name]) for name, total in seconds.items()}
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("exports", nargs="+", type=Path)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[32, 1])
    parser.add_argument("--every", type=int, default=1, help="time only every Nth batch of 32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the source's graphs here, and use any that it has"
    )
    parser.add_argument("--no-scores", action="store_true")
    arguments = parser.parse_args()
    model = haltwise.load(arguments.model, device="cpu")
    loaded, store = model._loaded, split_store(model, arguments.data, None)
    store = store.part([index for index in range(len(store)) if isinstance(store[index], haltwise.Sample)])
    decoded = [loaded.modality.decode(source_of(each)) for each in store.examples]
    prepare, has_head = preprocessing(loaded), "speedup" in loaded.calibration.report and loaded.source["has_head"]
    with tempfile.TemporaryDirectory() as scratch:
        files = source_files(loaded, prepare(decoded[:2]), arguments.keep or Path(scratch), has_head)
        sources = {name: in_session(path, prepare) for name, path in files}
    runs, scored = dict(sources), {}
    for folder in arguments.exports:
        export, in_haltwise = (
            haltwise_runtime.load(folder, threads=torch.get_num_threads()),
            haltwise.load(folder)._loaded,
        )
        for name, steps in ((folder.name, None), (f"{folder.name}, full depth", model.max_steps)):
            runs[name] = partial(export.predict, steps=steps)
            scored[name] = partial(run_depth, in_haltwise, store, in_haltwise.policy_for(None, steps), 32, "Scoring")
    scored |= {
        name: partial(source_outcomes, loaded, run, store, decoded)
        for name, run in sources.items()
        if has_head and "int8" in name
    }
    if not arguments.no_scores:
        full = run_depth(loaded, store, loaded.halting.fixed(model.max_steps), 32, "Scoring")
        for name, outcomes in {"float32 at full depth": lambda: full, **scored}.items():
            if shown_gap(name, loaded.task, outcomes(), full, store.targets) < -POINT:
                sources.pop(name, None)
    every = batches_of(store, range(len(store)), 32)[arguments.every // 2 :: arguments.every]
    print(f"{torch.get_num_threads()} threads, ONNX Runtime {onnxruntime.__version__}")
    for size in arguments.batch_size:
        indices = [index for batch in every for index in batch][:: 1 if size > 1 else 2]
        batches = [[decoded[index] for index in batch] for batch in batches_of(store, indices, size)]
        seconds = seconds_of(runs, batches, arguments.rounds, STRETCH[loaded.names["modality"]])
        print(f"| Batch {size}, {len(indices)} inputs | ms an input | Against the peer |")
        for name, each in seconds.items():
            print(
                f"| {name} | {1000 * each / len(indices):.2f} | {min(map(seconds.get, sources)) / each:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
