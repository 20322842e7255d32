"""Reranking, questions and entailment, each beside its source and its best fixed depth.

Run on an idle machine: python tests/benchmarks/pairs.py DATA FOLDER [--only rerank int8 questions sick]

DATA holds `scifact`, `squad` and `sick`. Models and results are kept in FOLDER, and are not made twice.
The first two are accelerated on validation, with its labels unused. Quality is on the whole test split, and times are
on an even part of it, with the rows in turns. The row `int8` needs the `benchmark` extra.
"""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import torch

import haltwise
import haltwise_runtime
from haltwise.acceleration.inputs import evenly
from haltwise.evaluation.flops import Flops
from haltwise.evaluation.scoring import paired_interval, run_depth, score
from haltwise.evaluation.timing import time_runs
from haltwise.inference.datasets import split_store
from haltwise.pretrained.conversion import original
from haltwise_runtime.policy import Outcome

RERANKER, READER = "cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-cased-distilled-squad"
TOP_K, TIMED_QUERIES, TIMED_QUESTIONS = 5, 32, 320


def made(folder, make):
    if not (folder / "model.json").exists():
        make(out=folder)
    return haltwise.load(folder)


def reranker(data, folder):
    options = {"agreement": 0.95, "top_k": TOP_K, "max_time": "20m"}
    return made(folder / "reranker", partial(haltwise.accelerate, RERANKER, data / "scifact", **options))


def quality(task, outcomes, full, targets):
    answers = ([each.answer for each in side] for side in (outcomes, full))
    against = {"difference": paired_interval(task, outcomes, full, targets), "agreement": task.agreement(*answers)}
    return {"metrics": task.metrics([each.answer for each in outcomes], targets), **against}


def beside_rivals(model, data, timed):
    loaded, store = model._loaded, split_store(model, data, "test")
    depths = {"full": model.max_steps, "fixed": loaded.calibration.validation["fixed_steps"]}
    policies = {name: loaded.halting.fixed(steps) for name, steps in depths.items()} | {"halting": loaded.policy}
    outcomes = {each: run_depth(loaded, store, each, 32, "Scoring") for each in set(policies.values())}
    runs = {each: (loaded, each) for each in outcomes} | {"source": original(loaded)}
    uncut = [n for n, each in enumerate(outcomes[policies["full"]]) if loaded.task._ranks or not each.parts]
    times, _ = time_runs(runs, store, evenly(uncut, timed), 1 if loaded.task._ranks else 32, 1)
    rows, flops, full = (
        {"source": {"ms": 1000 * times["source"].seconds / timed}},
        Flops(loaded, store),
        policies["full"],
    )
    for name, policy in policies.items():
        rows[name] = quality(loaded.task, outcomes[policy], outcomes[full], store.targets) | {
            "mean_steps": score(loaded.task, outcomes[policy], store.targets)["mean_steps"],
            "flops_share": flops.under(policy, outcomes[policy]) / flops.under(full, outcomes[full]),
            "ms": 1000 * times[policy].seconds / timed,
        }
    return rows


def rerank(data, folder):
    return beside_rivals(reranker(data, folder), data / "scifact", TIMED_QUERIES)


def questions(data, folder):
    model = made(folder / "reader", partial(haltwise.accelerate, READER, data / "squad", agreement=0.95))
    return beside_rivals(model, data / "squad", TIMED_QUESTIONS)


def int8(data, folder):
    """`CrossEncoder` first tries its batch sizes on validation. Its ranking of the test split is the reference."""
    from sentence_transformers import CrossEncoder

    model, rival = reranker(data, folder), CrossEncoder(RERANKER, device="cpu")
    made(folder / "reranker-int8", partial(haltwise.export, model, data=data / "scifact/validation.jsonl", int8=True))
    ours = haltwise_runtime.load(folder / "reranker-int8", threads=torch.get_num_threads())
    store, tried = split_store(model, data / "scifact", "test"), split_store(model, data / "scifact", "validation")

    def theirs(size, query, passages):
        return [{"index": int(e["corpus_id"])} for e in rival.rank(query, passages, top_k=TOP_K, batch_size=size)]

    def timed(rank, example):
        time.sleep(0.05)  # In which the other library's threads stop spinning.
        started = time.perf_counter()
        return Outcome({"ranking": rank(*example.source)}, [], [], None), time.perf_counter() - started

    seconds = {n: sum(timed(partial(theirs, n), each)[1] for each in tried.examples[:4]) for n in (32, 8, 4, 2, 1)}
    runs = {"source": partial(theirs, min(seconds, key=seconds.get)), "halting": partial(ours.rank, top_k=TOP_K)}
    runs["full"] = partial(ours.rank, top_k=TOP_K, threshold=1.0)
    found = [{name: timed(rank, each) for name, rank in runs.items()} for each in store.examples]
    outcomes = {name: [each[name][0] for each in found] for name in runs}
    return {
        name: quality(model._loaded.task, outcomes[name], outcomes["source"], store.targets)
        | {"ms": 1000 * sum(each[name][1] for each in found) / len(found)}
        for name in runs
    }


def sick(data, folder):
    return beside_rivals(
        made(folder / "sick", partial(haltwise.train, "sick-minilm", data / "sick")), data / "sick", 3200
    )


def show(name, rows):
    print(f"{name}: the source takes {rows['source']['ms']:.1f} ms")
    for row, each in ((row, each) for row, each in rows.items() if "metrics" in each):
        metrics = ", ".join(f"{metric} {value:.3f}" for metric, value in each["metrics"].items())
        difference = "{value:+.3f} ({low:+.3f}, {high:+.3f})".format(**each["difference"])
        cost = (
            f"{each['mean_steps']:.2f} steps, {each['flops_share']:.0%} of the FLOPs | " if "mean_steps" in each else ""
        )
        speed = f"{rows['source']['ms'] / each['ms']:.2f}x the source"
        print(f"  {row:8}{metrics} | {difference} | agreement {each['agreement']:.3f} | {cost}{speed}")


def main():
    parts = {each.__name__: each for each in (rerank, int8, questions, sick)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for name in arguments.only:
        if not (file := arguments.folder / f"{name}.json").exists():
            file.write_text(json.dumps(parts[name](arguments.data, arguments.folder), indent=1))
        show(name, json.loads(file.read_text()))


if __name__ == "__main__":
    main()
