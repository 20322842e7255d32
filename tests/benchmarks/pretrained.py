"""Pretrained taggers and image classifiers: accelerated on validation, or fine-tuned with no settings."""

import csv

from racing import race


def tagger(harness):
    return harness.accelerated("names", "dslim/bert-base-NER", "wikigold")


def classifier(harness):
    """Without labels."""
    source = "google/vit-base-patch16-224"
    return harness.accelerated("vit", source, "imagenet/validation", agreement=0.98, max_time="20m")


def imagenet_test(harness, model):
    """Each picture with the model's own name for its class, since names vary between copies and some repeat."""
    labels, folder = model._loaded.states["task"]["labels"], harness.data / "imagenet"
    with (folder / "test.csv").open(encoding="utf-8") as file:
        return [(folder / row["path"], labels[int(row["index"])]) for row in csv.DictReader(file)]


def tagging(harness):
    return race(tagger(harness), harness.data / "wikigold", batches=9)


def vit(harness):
    model = classifier(harness)
    return race(model, imagenet_test(harness, model), batches=4)


def flowers(harness):
    return race(harness.trained("flowers", "classify", "flowers", "--init=auto"), harness.data / "flowers", batches=8)
