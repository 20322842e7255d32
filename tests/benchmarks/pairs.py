"""Reranking, questions and entailment. The first two are accelerated on validation, with its labels unused."""

import time
from functools import partial

import torch
from harness import ratio
from racing import quality, race

import haltwise
import haltwise_runtime
from haltwise.inference.datasets import split_store
from haltwise_runtime.policy import Outcome

RERANKER, READER = "cross-encoder/ms-marco-MiniLM-L6-v2", "distilbert/distilbert-base-cased-distilled-squad"
TOP_K = 5


def reranker(harness):
    return harness.accelerated("reranker", RERANKER, "scifact", agreement=0.95, top_k=TOP_K, max_time="20m")


def reranking(harness):
    return race(reranker(harness), harness.data / "scifact", batches=24)


def questions(harness):
    return race(harness.accelerated("reader", READER, "squad", agreement=0.95), harness.data / "squad", batches=6)


def entailment(harness):
    return race(harness.trained("sick", "sick-minilm", "sick"), harness.data / "sick", batches=40)


def reranking_int8(harness):
    """`CrossEncoder` first tries its batch sizes on validation. Its ranking of the test split is the reference."""
    from sentence_transformers import CrossEncoder

    model, rival, data = reranker(harness), CrossEncoder(RERANKER, device="cpu"), harness.data / "scifact"
    export = harness.made("reranker-int8", haltwise.export, model, data=data / "validation.jsonl", int8=True)
    ours = haltwise_runtime.load(export, threads=torch.get_num_threads())
    store, tried = split_store(model, data, "test"), split_store(model, data, "validation")

    def theirs(size, query, passages):
        return [{"index": int(e["corpus_id"])} for e in rival.rank(query, passages, top_k=TOP_K, batch_size=size)]

    def timed(rank, example):
        time.sleep(0.05)  # In which the other library's threads stop spinning.
        started = time.perf_counter()
        return Outcome({"ranking": rank(*example.source)}, [1], [1], None), time.perf_counter() - started

    tries = {n: sum(timed(partial(theirs, n), each)[1] for each in tried.examples[:4]) for n in (32, 8, 4, 2, 1)}
    runs = {"peer": partial(theirs, min(tries, key=tries.get)), "halting": partial(ours.rank, top_k=TOP_K)}
    runs["full"] = partial(ours.rank, top_k=TOP_K, threshold=1.0)
    found = [{name: timed(rank, each) for name, rank in runs.items()} for each in store.examples]
    outcomes, seconds = ({name: [each[name][part] for each in found] for name in runs} for part in (0, 1))
    task, against = model._loaded.task, {name: ratio(seconds[name], seconds["halting"]) for name in ("peer", "full")}
    return {
        "metric": task.metric,
        "examples": len(store),
        "rows": {name: quality(task, outcomes[name], outcomes["peer"], store.targets) for name in runs},
        "speeds": {1: {"ms": {name: 1000 * sum(seconds[name]) / len(store) for name in runs}, "against": against}},
        "peer_seconds_by_batch_size": tries,
    }
