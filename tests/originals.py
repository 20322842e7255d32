"""Tiny random models of each family, saved by their own libraries, and a way to run any of them there."""

import json
import string
from pathlib import Path

import timm
import torch
import transformers as hf
from tokenizers import ByteLevelBPETokenizer

import haltwise
import toys

SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
NARROW = SHAPE | {"hidden_size": 16, "intermediate_size": 24}
LABELS = {"id2label": dict(enumerate(reversed(toys.WORDS)))}
TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 32, "depth": 3, "num_heads": 2}
WAVE = {"conv_dim": [8, 8, 8], "conv_kernel": [10, 8, 8], "conv_stride": [5, 8, 8], "vocab_size": 30}
WAVE |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "pad_token_id": 2}


def shaken(model):
    """Fresh norms and biases are all alike, so a swap of two would go unseen."""
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def word_pieces(folder):
    words = [*(word for each in toys.WORDS.values() for word in each), *string.ascii_lowercase, *string.digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words, *(f"##{each}" for each in words)]
    return hf.BertTokenizer({token: index for index, token in enumerate(tokens)})


def byte_pairs(folder):
    learner = ByteLevelBPETokenizer()
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    learner.train_from_iterator([text for text, _ in toys.texts(5)], 300, special_tokens=specials, show_progress=False)
    learned = json.loads(learner.to_str())["model"]
    return hf.RobertaTokenizer(learned["vocab"], [tuple(each) for each in learned["merges"]])


def marked_pieces(folder):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "spy", "salt", *"(),.'-", *string.ascii_lowercase]
    return hf.BertTokenizer({token: n for n, token in enumerate([*tokens, *(f"##{each}" for each in tokens[5:])])})


def unigrams(folder):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", "▁spy", "salt", "▁(", *"(),.'-", *string.ascii_letters, "<mask>"]
    return hf.XLMRobertaTokenizer([(each, -1.0) for each in tokens])


def letters(folder):
    units = ["<s>", "|", "<pad>", "<unk>", *string.ascii_uppercase]  # The blank is not the first.
    (folder / "vocab.json").write_text(json.dumps({unit: index for index, unit in enumerate(units)}))
    return hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), hf.Wav2Vec2CTCTokenizer(folder / "vocab.json"))


def scaled(folder):
    return hf.ViTImageProcessor(size={"height": 16, "width": 16})


def cropped(folder):
    return hf.BitImageProcessor(size={"shortest_edge": 20}, crop_size={"height": 16, "width": 16})


TEXT, PATCHES = {"vocab_size": 300, "max_position_embeddings": 40}, {"image_size": 16, "patch_size": 4}
SEVERAL = {"problem_type": "multi_label_classification"}
NAMES = {"id2label": dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])), "initializer_range": 0.2}
NAMES |= {"vocab_size": 300, "max_position_embeddings": 66}
IN_TRANSFORMERS = {
    "bert": ("BertForSequenceClassification", word_pieces, TEXT | LABELS),
    "minilm": ("BertModel", word_pieces, TEXT),
    "tagger": ("BertForTokenClassification", word_pieces, TEXT | {"id2label": {0: "O", 1: "B-X", 2: "I-X"}}),
    "names": ("BertForTokenClassification", marked_pieces, NAMES),
    "names-bpe": ("RobertaForTokenClassification", byte_pairs, NAMES),
    "names-unigram": ("XLMRobertaForTokenClassification", unigrams, NAMES),
    "reranker": ("BertForSequenceClassification", word_pieces, TEXT | {"num_labels": 1}),
    "similarity": (
        "BertForSequenceClassification",
        word_pieces,
        TEXT | {"num_labels": 1, "problem_type": "regression"},
    ),
    "questions": ("BertForQuestionAnswering", marked_pieces, NAMES | {"id2label": {0: "start", 1: "end"}}),
    "questions-bpe": ("RobertaForQuestionAnswering", byte_pairs, NAMES | {"id2label": {0: "start", 1: "end"}}),
    "multilabel": ("BertForSequenceClassification", word_pieces, TEXT | LABELS | SEVERAL),
    "roberta": ("RobertaForSequenceClassification", byte_pairs, TEXT | LABELS | {"type_vocab_size": 1}),
    "albert": ("AlbertForSequenceClassification", word_pieces, TEXT | LABELS | {"embedding_size": 8}),
    "distilbert": ("DistilBertForSequenceClassification", word_pieces, TEXT | LABELS | {"hidden_dim": 48}),
    "names-distilbert": ("DistilBertForTokenClassification", marked_pieces, NAMES | {"hidden_dim": 48}),
    "mpnet": ("MPNetForSequenceClassification", byte_pairs, TEXT | LABELS | {"max_position_embeddings": 300}),
    "vit": ("ViTForImageClassification", scaled, PATCHES | LABELS),
    "multilabel-vit": ("ViTForImageClassification", scaled, PATCHES | LABELS | SEVERAL),
    "dinov2": ("Dinov2ForImageClassification", cropped, PATCHES | LABELS | {"image_size": 24}),
    "wav2vec2": ("Wav2Vec2ForCTC", letters, WAVE),
    "xls-r": ("Wav2Vec2ForCTC", letters, WAVE | {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}),
}
WHISPERS = {"whisper": (("en", "zh", "de"), 80), "whisper.en": ((), 128)}
IN_TIMM = {"timm-vit": "vit_tiny_patch16_224", "deit": "deit_tiny_distilled_patch16_224"}
IN_TIMM |= {"deit3": "deit3_small_patch16_224", "registers": "vit_small_patch14_reg4_dinov2"}
IN_TIMM |= {"registers-mean": "vit_medium_patch16_reg4_gap_256", "no-class-token": "vit_medium_patch16_gap_240"}
IN_TIMM |= {"class-token-and-mean": "vit_base_patch16_gap_224"}
TIMM_VARIANTS = {"registers": {"num_classes": 1000}, "no-class-token": {"num_classes": 1000}}
TIMM_VARIANTS |= {"class-token-and-mean": {"class_token": True, "fc_norm": False, "num_classes": 1000}}
TIMM_VARIANTS |= {"registers-mean": {"num_classes": 1000}}


def write_whisper(folder, languages, bands):
    """Its tokens are bytes and a few pairs of them, and then Whisper's marks in their order."""
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator([text for text, _ in toys.texts(5)], 280, show_progress=False)
    learned = json.loads(learner.to_str())["model"]
    marks = [
        "startoftranscript",
        "en",
        "zh",
        "de",
        "translate",
        "transcribe",
        "startofprev",
        "nospeech",
        "notimestamps",
    ]
    tokenizer = hf.WhisperTokenizer(learned["vocab"], [tuple(each) for each in learned["merges"]])
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{each}|>" for each in marks]})
    ids = {each: tokenizer.convert_tokens_to_ids(f"<|{each}|>") for each in ["endoftext", *marks]}
    ends = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids["endoftext"])
    ends |= {"decoder_start_token_id": ids["startoftranscript"], "begin_suppress_tokens": [220, ids["endoftext"]]}
    shape = {"d_model": 16, "vocab_size": len(tokenizer), "max_target_positions": 40, "num_mel_bins": bands}
    for half, layers in (("encoder", 3), ("decoder", 2)):
        shape |= {f"{half}_layers": layers, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 24}
    model = shaken(hf.WhisperForConditionalGeneration(hf.WhisperConfig(**shape, **ends, init_std=0.3)))
    ends |= {"suppress_tokens": [5, *(ids[each] for each in marks)], "no_timestamps_token_id": ids["notimestamps"]}
    if languages:
        ends["lang_to_id"] = {f"<|{each}|>": ids[each] for each in languages}
        ends["task_to_id"] = {each: ids[each] for each in ("translate", "transcribe")}
    settings = {"max_length": 40, "is_multilingual": bool(languages), "prev_sot_token_id": ids["startofprev"]}
    model.generation_config = hf.GenerationConfig(**ends, **settings, alignment_heads=[[1, 0], [1, 1]])
    model.save_pretrained(folder)
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(bands), tokenizer).save_pretrained(folder)
    return folder


def write(kind, folder, timm_shape=TIMM, shape=SHAPE):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    if kind in WHISPERS:
        return write_whisper(folder, *WHISPERS[kind])
    if kind in IN_TIMM:
        timm_shape = TIMM_VARIANTS.get(kind, {}) | timm_shape
        model = timm.create_model(IN_TIMM[kind], **timm_shape)
        model.pretrained_cfg["input_size"] = (3, *model.patch_embed.img_size)
        timm.models._hub.save_for_hf(
            shaken(model) if timm_shape else model, folder, model_args=timm_shape, safe_serialization=True
        )
        return folder
    name, processor, settings = IN_TRANSFORMERS[kind]
    cls = getattr(hf, name)
    shaken(cls(cls.config_class(**shape, **settings))).save_pretrained(folder)
    processor(folder).save_pretrained(folder)
    return folder


@torch.no_grad()
def write_decisive(kind, folder, inputs):
    """A toy of six layers, which gives each label to some of these inputs and is sure of most."""
    write(kind, folder, shape=SHAPE | {"num_hidden_layers": 6})
    model, run = getattr(hf, IN_TRANSFORMERS[kind][0]).from_pretrained(folder), runner(str(folder))
    head, found = getattr(model, "qa_outputs", None) or model.classifier, map(run, inputs)
    logits = torch.cat([head(states) if own is None else own.flatten(0, -2) for states, own in found])
    head.bias -= logits.mean(dim=0)
    for weight in head.parameters():
        weight *= 4 / logits.std(dim=0).mean()
    model.save_pretrained(folder)
    return folder


def runner(name):
    """From one input to its last states and its logits, if any, by the library's own preprocessing."""
    if Path(name).is_dir() and "architecture" in json.loads(Path(name, "config.json").read_text()):
        model = timm.create_model(f"local-dir:{name}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda image: ((states := model.forward_features(transform(image)[None]))[0], model.forward_head(states))
    config = hf.AutoConfig.from_pretrained(name)
    kind = config.architectures[0]
    model = (hf.AutoModel if "MaskedLM" in kind else getattr(hf, kind)).from_pretrained(name).eval()
    if config.model_type in ("vit", "dinov2"):
        prepare, options = hf.AutoImageProcessor.from_pretrained(name, backend="pil"), {}
    elif config.model_type == "wav2vec2":
        prepare, options = hf.AutoFeatureExtractor.from_pretrained(name), {"sampling_rate": 16_000}
    else:
        prepare, options = hf.AutoTokenizer.from_pretrained(name), {}

    def run(source):
        if isinstance(source, tuple):  # A sound with its rate, or a pair of texts.
            source = source[0] if options else [source]
        given = prepare(source, return_tensors="pt", **options)
        return model.base_model(**given).last_hidden_state[0], getattr(model(**given), "logits", None)

    return run


@torch.no_grad()
def errors(model, name, sources):
    """The relative error of each input's last states, in our one padded batch against theirs alone."""
    loaded, run = model._loaded, runner(name)
    batch = haltwise.Batch.of([loaded.modality.read(each) for each in sources])
    readout = loaded.network.core(loaded.network.encoder(batch))
    pairs = zip(readout.values, readout.is_padding, (run(each)[0] for each in sources), strict=True)
    return [float((ours[~is_padding] - theirs).norm() / theirs.norm()) for ours, is_padding, theirs in pairs]
