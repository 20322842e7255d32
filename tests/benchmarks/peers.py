"""A converted model beside its source, in torch and in ONNX Runtime, all in float32 and in one run.

Run on an idle machine: python tests/benchmarks/peers.py MODEL DATA [--batch-size 1 32]

Every row runs from decoded inputs to answers on the test split, in length-sorted batches. The rows take turns on
stretches of inputs, with a pause between them in which a runtime's threads stop spinning.

The source is exported with the attention operator, and again for ONNX Runtime's own transformer optimiser. With
--published, an ONNX file from the Hub goes through that optimiser too. The fastest is the peer. Each gets our
modality's preprocessing, or for text the batched tokenizer, and has no head: its quality is ours at full depth.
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
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.optimizer import optimize_model

import haltwise
from haltwise.data.datasets import source_of
from haltwise.data.store import read_input
from haltwise.evaluation.scoring import paired_interval, run_depth, score
from haltwise.evaluation.timing import batches_of
from haltwise.inference.datasets import split_store
from haltwise.inference.running import infer
from haltwise.pretrained.conversion import original

STRETCH = {"text": 128, "image": 16}


class States(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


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


def onnx_sources(loaded, decoded, folder, published):
    """By name: the source as a function from decoded inputs to its last states."""
    prepare, core, paths = preprocessing(loaded), loaded.config.core, {}
    example = {name: torch.from_numpy(each) for name, each in prepare(decoded).items()}
    is_text = "input_ids" in example
    axes = dict.fromkeys((0, 1) if is_text else (0,), torch.export.Dim.AUTO)
    for name, attention, opset in (("attention operator", "sdpa", 23), ("optimiser", "eager", 18)):
        model = haltwise.Pretrained(loaded.source["model"]).load("AutoModel", attn_implementation=attention)
        module, paths[name] = States(model, list(example)).eval(), str(folder / f"{opset}.onnx")
        given = {"input_names": list(example), "opset_version": opset, "external_data": False, "verbose": False}
        if not Path(paths[name]).exists():
            torch.onnx.export(
                module, (*example.values(),), paths[name], dynamic_shapes=((axes,) * len(example),), **given
            )
    if published:
        paths["published, optimiser"] = hf_hub_download(published, "onnx/model.onnx")
    for name, path in paths.items():
        if name.endswith("optimiser"):
            optimize_model(path, "bert" if is_text else "vit", core.heads, core.dim).save_model_to_file(
                path := str(folder / "fused.onnx")
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options)
        run = partial(in_session, session, prepare, any(each.name == "token_type_ids" for each in session.get_inputs()))
        with torch.no_grad():
            np.testing.assert_allclose(run(decoded), module(*example.values()), atol=5e-3)
        yield f"source in ONNX Runtime, {name}", run


def in_session(session, prepare, needs_types, decoded):
    given = prepare(decoded)
    return session.run(None, given | {"token_type_ids": np.zeros_like(given["input_ids"])} if needs_types else given)[0]


def ours(loaded, depth, decoded):
    return infer(loaded, [read_input(loaded.modality, loaded.task, each) for each in decoded], depth, len(decoded))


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
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--published", metavar="REPOSITORY", help="one that holds the source as onnx/model.onnx")
    parser.add_argument("--every", type=int, default=1, help="time only every Nth example")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the exports here, and use any that it has")
    arguments = parser.parse_args()
    model = haltwise.load(arguments.model, device="cpu")
    loaded, store = model._loaded, split_store(model, arguments.data, None)
    indices = range(0, len(store), arguments.every)
    decoded = {index: loaded.modality.decode(source_of(store.examples[index])) for index in indices}
    with tempfile.TemporaryDirectory() as scratch:
        if not (export := (folder := arguments.keep or Path(scratch)) / "export").exists():
            haltwise.export(model, export)
        export = haltwise.load(export)._loaded
        sources = dict(onnx_sources(loaded, list(decoded.values())[:2], folder, arguments.published))
    cap, fixed = model.max_steps, loaded.calibration.validation["fixed_steps"]
    depths = {
        "full depth": loaded.halting.fixed(cap),
        "halting": loaded.halting,
        f"fixed at {fixed}": loaded.halting.fixed(fixed),
    }
    outcomes = {name: run_depth(export, store, depth, 32, "Scoring") for name, depth in depths.items()}
    for name, found in outcomes.items():
        scores = score(loaded.task, found, store.targets)
        gap = "{value:+.4f} ({low:+.4f}, {high:+.4f})".format(
            **paired_interval(loaded.task, found, outcomes["full depth"], store.targets)
        )
        print(f"export, {name}: {scores['metrics'][loaded.task.metric]:.4f} at {scores['mean_steps']:.2f} steps; {gap}")
    runs = {f"export, {name}": partial(ours, export, depth) for name, depth in list(depths.items())[1:]} | sources
    runs |= {"model in torch": partial(ours, loaded, depths["halting"]), "source in transformers": original(loaded)}
    print(f"{len(indices)} examples, {torch.get_num_threads()} threads, ONNX Runtime {onnxruntime.__version__}")
    for size in arguments.batch_size:
        batches = [[decoded[index] for index in batch] for batch in batches_of(store, indices, size)]
        seconds = seconds_of(runs, batches, arguments.rounds, STRETCH[loaded.config.modality.name])
        print(f"| Batch {size} | ms an input | Against the fastest source in ONNX Runtime |\n|---|---|---|")
        for name, each in seconds.items():
            print(
                f"| {name} | {1000 * each / len(indices):.2f} | {min(map(seconds.get, sources)) / each:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
