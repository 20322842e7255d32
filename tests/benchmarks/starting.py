"""A fresh process, from its start to its first answer, with a stored tagger: the median of several rounds."""

import statistics
import sys

from harness import cost
from peers import export_of, source_folder
from pretrained import tagger

from processes import HALTWISE

ROUNDS, TEXT = 5, "Ada went to Paris"
BARE = """
import sys, numpy, onnxruntime, tokenizers
ids = numpy.array([tokenizers.Tokenizer.from_file(sys.argv[1] + "/tokenizer.json").encode(sys.argv[2]).ids])
session = onnxruntime.InferenceSession(sys.argv[1] + "/attention-int8.onnx")
session.run(None, {"input_ids": ids, "attention_mask": numpy.ones_like(ids)})
"""
PIPELINE = "import sys, transformers; transformers.pipeline('ner', sys.argv[1])(sys.argv[2])"


def starting(harness):
    model = tagger(harness)
    commands = {
        "help": [*HALTWISE, "--help"],
        "haltwise": [*HALTWISE, "predict", model._folder, TEXT],
        "transformers": [sys.executable, "-c", PIPELINE, model._loaded.source["model"].partition("@")[0], TEXT],
        "runtime": [sys.executable, "-m", "haltwise_runtime", "predict", export_of(harness, model, "wikigold"), TEXT],
        "onnxruntime": [sys.executable, "-c", BARE, source_folder(harness, model), TEXT],
    }
    rounds = [{name: cost(*each) for name, each in commands.items()} for _ in range(ROUNDS)]
    return {
        name: {key: statistics.median(each[name][key] for each in rounds) for key in rounds[0][name]}
        for name in commands
    }
