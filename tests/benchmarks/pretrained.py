"""Pretrained taggers and image classifiers: accelerated on validation, or fine-tuned with no settings."""

from racing import race


def tagger(harness):
    return harness.accelerated("names", "dslim/bert-base-NER", "wikigold")


def classifier(harness):
    """Without labels."""
    source = "google/vit-base-patch16-224"
    return harness.accelerated("vit", source, "imagenet/validation", agreement=0.98, max_time="20m")


def tagging(harness):
    return race(tagger(harness), harness.data / "wikigold", batches=9)


def vit(harness):
    return race(classifier(harness), harness.data / "imagenet", batches=4)


def flowers(harness):
    return race(harness.trained("flowers", "classify", "flowers", "--init=auto"), harness.data / "flowers", batches=8)
