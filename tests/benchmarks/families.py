"""How closely each family's last states match those of its own library. It downloads 2.5 GB."""

import csv

import soundfile
import torch
import transformers
from PIL import Image

import haltwise
import originals

TEXT = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "dslim/bert-base-NER",
    "FacebookAI/roberta-base",
    "albert/albert-base-v2",
]
IMAGE = ["google/vit-base-patch16-224", "facebook/dinov2-small", *originals.IN_TIMM]
SPEECH = "facebook/wav2vec2-base-960h"


@torch.no_grad()
def families(harness):
    data, scratch, errors = harness.data, harness.folder / "families", {}
    with (data / "banking77/test.csv").open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)][::200]
    images = [Image.open(path).convert("RGB") for path in sorted(data.glob("flowers/test/*/*"))[::200]]
    paths = sorted(path for path in data.glob("librispeech/test-other/*/*/*") if path.suffix != ".txt")
    clips = [soundfile.read(path, dtype="float32") for path in paths]
    for name, sources in (dict.fromkeys(TEXT, texts) | dict.fromkeys(IMAGE, images) | {SPEECH: clips[:4]}).items():
        original = originals.write(name, scratch / name, {}) if name in originals.IN_TIMM else name
        model = haltwise.convert(original, scratch / "ours", overwrite=True)
        errors[name] = float(max(originals.errors(model, original, sources)))
    theirs = transformers.AutoModelForCTC.from_pretrained(SPEECH)
    processor, same = transformers.AutoProcessor.from_pretrained(SPEECH), 0
    for (wave, rate_hz), ours in zip(clips, model.predict(paths), strict=True):
        logits = theirs(**processor(wave, sampling_rate=rate_hz, return_tensors="pt")).logits
        same += processor.decode(logits[0].argmax(dim=1)) == ours.text
    return {"relative_errors": errors, "transcripts": len(paths), "same_transcripts": same}
