"""Which stored races each table shows, under which names. One that has not been measured has no row."""

METRICS = {"f1": "F1", "map50": "mAP50", "wer": "WER", "mrr": "MRR@5", "accuracy": "Accuracy", "loss": "Nats"}
IN_TORCH = {
    "tagging": "bert-base-NER, wikigold",
    "vit": "ViT-B/16, ImageNet",
    "whisper": "whisper-base, LibriSpeech",
    "reranking": "ms-marco-MiniLM-L6, SciFact",
    "questions": "DistilBERT, SQuAD",
    "flowers": "`classify --init auto`, flowers",
    "entailment": "`sick-minilm`",
    "detection": "`roadsigns-dinov2`",
    "detection_untuned": "`detect --init auto`, BCCD",
    "generation": "`tinyshakespeare core.min_steps=2`",
}
BESIDE_PEERS = {
    "tagging_int8": ("bert-base-NER, wikigold", "ONNX Runtime, int8"),
    "vit_int8": ("ViT-B/16, ImageNet", "ONNX Runtime, int8"),
    "reranking_int8": ("ms-marco-MiniLM-L6, SciFact", "sentence-transformers, float32"),
    "whisper_int8/librispeech": ("whisper-base, LibriSpeech", "faster-whisper, int8"),
    "whisper_int8/an4": ("whisper-base, AN4 clip by clip", "faster-whisper, int8"),
    "whisper_int8/longform": ("whisper-base, two long recordings", "faster-whisper, int8"),
    "detection_peer": (
        "A DINOv2 detector in torch, road signs",
        "FCOS on ResNet-18, float32; each at its best batch size",
    ),
}


def tables(results):
    scratch = results["detection_from_scratch"]["seeds"]
    in_torch = [_row(race, label) for key, label in IN_TORCH.items() if (race := _found(results, key))]
    return {
        "in_torch": in_torch + [_row(race, f"`roadsigns`, seed {seed}") for seed, race in enumerate(scratch, 1)],
        "beside_peers": [_row(race, *names) for key, names in BESIDE_PEERS.items() if (race := _found(results, key))],
    }


def _found(results, key):
    name, _, part = key.partition("/")
    return results[name][part] if part and name in results else results.get(name)


def _row(race, label, peer=None):
    """The first speeds are those of a batch, which for a reranker is one query."""
    batched, *alone = race["speeds"].values()
    names = {"label": label, "peer": peer, "metric": METRICS[race["metric"]]}
    return race | names | {"batched": batched, "alone": alone[0] if alone else {"against": {}}}
