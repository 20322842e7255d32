"""A converted model beside its source, in torch and in ONNX Runtime, all in float32 and in one run.

Run on an idle machine: python tests/benchmarks/peers.py MODEL DATA [--batch-size 1 32]

Every row runs from decoded inputs to answers on the test split, in length-sorted batches, taking turns on each batch.
The source is exported with and without ONNX Runtime's own transformer optimiser, and the faster is the peer. Both
get our modality's preprocessing, or for text the batched tokenizer. Where the source has no head for the task, it is
timed without one, and its quality is taken to be that of our model at full depth.
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.transformers.optimizer import optimize_model

import haltwise
from haltwise.analysis.evaluation import run_depth
from haltwise.analysis.scoring import paired_interval, score
from haltwise.analysis.timing import time_runs
from haltwise.data.datasets import source_of
from haltwise.deploy.conversion import original
from haltwise.deploy.depths import Depth
from haltwise.deploy.predictor import split_store


class States(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def preprocessing(bundle):
    if bundle.config.modality.name == "text":
        tokenizer = transformers.AutoTokenizer.from_pretrained(bundle.source["model"]).backend_tokenizer
        tokenizer.enable_padding()

        def tokenise(texts):
            found = tokenizer.encode_batch_fast(texts) if len(texts) > 1 else [tokenizer.encode(texts[0])]
            ids, masks = [each.ids for each in found], [each.attention_mask for each in found]
            return {"input_ids": np.array(ids), "attention_mask": np.array(masks)}

        return tokenise
    options = bundle.network.encoder.options
    mean, std = (255 * np.array(each, np.float32)[:, None, None] for each in (options.pixel_mean, options.pixel_std))

    def scale(images):
        pixels = np.stack([bundle.modality.read(each).values.numpy().transpose(2, 0, 1) for each in images])
        return {"pixel_values": np.ascontiguousarray((pixels - mean) / std)}

    return scale


def onnx_sources(bundle, decoded, folder):
    """By name: the source as a function from decoded inputs to its last states."""
    prepare, core, runs = preprocessing(bundle), bundle.config.core, {}
    example = {name: torch.from_numpy(each) for name, each in prepare(decoded).items()}
    is_text = "input_ids" in example
    axes = dict.fromkeys((0, 1) if is_text else (0,), torch.export.Dim.AUTO)
    for name, attention, opset in (("attention operator", "sdpa", 23), ("optimiser", "eager", 18)):
        model = transformers.AutoModel.from_pretrained(bundle.source["model"], attn_implementation=attention).eval()
        module, path = States(model, list(example)).eval(), str(folder / f"{opset}.onnx")
        given = {"input_names": list(example), "opset_version": opset, "external_data": False, "verbose": False}
        torch.onnx.export(module, tuple(example.values()), path, dynamic_shapes=((axes,) * len(example),), **given)
        if name == "optimiser":
            fused = optimize_model(path, "bert" if is_text else "vit", core.heads, core.dim)
            print(name, {key: count for key, count in fused.get_fused_operator_statistics().items() if count})
            fused.save_model_to_file(path)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it would slow the next row.
        session = onnxruntime.InferenceSession(path, options)
        runs[name] = lambda inputs, session=session: session.run(None, prepare(inputs))[0]
        with torch.no_grad():
            np.testing.assert_allclose(runs[name](decoded), module(*example.values()), atol=5e-3)
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--every", type=int, default=1, help="time only every Nth example")
    arguments = parser.parse_args()
    model = haltwise.load(arguments.model, device="cpu")
    bundle, store = model._bundle, split_store(model, arguments.data, None)
    with tempfile.TemporaryDirectory() as scratch:
        haltwise.export(model, Path(scratch, "export"))
        export = haltwise.load(Path(scratch, "export"))._bundle
        decoded = [bundle.modality.decode(source_of(each)) for each in store.examples[:2]]
        sources = onnx_sources(bundle, decoded, Path(scratch))
    cap, fixed = model.max_steps, bundle.validation["fixed_steps"]
    halting = Depth(cap, bundle.threshold)
    in_onnx = {"halting": halting, f"fixed at {fixed}": Depth(fixed), "full depth": Depth(cap)}
    in_onnx = {f"export, {name}": (export, depth) for name, depth in in_onnx.items()}
    outcomes = {name: run_depth(export, store, depth, 32, "Scoring") for name, (_, depth) in in_onnx.items()}
    for name, found in outcomes.items():
        scores, gap = (
            score(bundle.task, found, store.targets),
            paired_interval(bundle.task, found, outcomes["export, full depth"], store.targets),
        )
        print(
            f"{name}: {scores['metrics'][bundle.task.metric]:.4f} at {scores['mean_steps']:.2f} steps;",
            "{value:+.4f} ({low:+.4f}, {high:+.4f})".format(**gap),
        )
    runs = {**in_onnx, **{f"source in ONNX Runtime, {name}": each for name, each in sources.items()}}
    in_torch = {"model in torch, halting": (bundle, halting), "source in transformers": original(bundle)}
    indices = range(0, len(store), arguments.every)
    print(f"{len(indices)} examples, {torch.get_num_threads()} threads, ONNX Runtime {onnxruntime.__version__}")
    for size in arguments.batch_size:
        # Torch's threads spin for a while after their work, so the two runtimes do not take turns with each other.
        times = time_runs(runs, store, indices, size, 3)[0] | time_runs(in_torch, store, indices, size, 3)[0]
        peer = min(each.seconds for name, each in times.items() if name.startswith("source in ONNX"))
        print(f"| Batch {size} | ms an input | Against the source in ONNX Runtime |\n|---|---|---|")
        for name, each in times.items():
            print(f"| {name} | {1000 * each.seconds / len(indices):.3f} | {peer / each.seconds:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
