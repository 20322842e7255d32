"""A fresh process, from its start to its first answer: an export in haltwise-runtime, and its source in ONNX Runtime.

Run on an idle machine: python tests/benchmarks/cold_start.py PYTHON EXPORT [SOURCE.onnx...]

PYTHON is that of an environment that holds only the runtime. The model reads text. The source gets the export's
tokenizer, and `peers.py --keep` writes its graphs.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 7
OURS = "import sys, haltwise_runtime; haltwise_runtime.load(sys.argv[1], threads=2).predict(['where is my card'])"
BARE = """
import sys, numpy, onnxruntime, tokenizers
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
ids = numpy.array([tokenizers.Tokenizer.from_file(sys.argv[2]).encode("where is my card").ids])
onnxruntime.InferenceSession(sys.argv[1], options).run(None, {"input_ids": ids, "attention_mask": numpy.ones_like(ids)})
"""


def measured(command):
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}).pid, 0)
    assert status == 0
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


python, export, *sources = sys.argv[1:]
with tempfile.NamedTemporaryFile("w") as tokenizer:
    json.dump(json.loads(Path(export, "model.json").read_text())["modality"]["tokenizer"], tokenizer)
    tokenizer.flush()
    commands = {export: [python, "-c", OURS, export]} | {e: [python, "-c", BARE, e, tokenizer.name] for e in sources}
    rounds = [{name: measured(each) for name, each in commands.items()} for _ in range(ROUNDS)]
for name in commands:
    medians = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
    print("{}: {:.2f} s, {:.2f} s of CPU, {:.0f} MB".format(name, *medians))
