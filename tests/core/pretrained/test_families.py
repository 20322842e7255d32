"""What is particular to DistilBERT, MPNet and timm's ViTs."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import haltwise
import originals
from approximate import approximately
from haltwise import HaltwiseError
from haltwise.model.stopping import forced_depths

TEXTS = ["spy", "The kitten ate salt, 42 times!", "spy salt kitten agent " * 4]
PICTURES = [Image.fromarray(each) for each in np.random.default_rng(0).integers(0, 256, (3, 20, 20, 3), np.uint8)]


@pytest.mark.parametrize("kind", ["distilbert", "mpnet"])
def test_a_bare_encoder_gives_the_mean_of_its_states(converted, tmp_path, kind):
    original = converted(kind)[0]
    for each in (transformers.AutoModel, transformers.AutoTokenizer):
        each.from_pretrained(original).save_pretrained(tmp_path / "bare")
    mean = originals.runner(original)(TEXTS[1])[0].mean(dim=0)
    ours = haltwise.convert(tmp_path / "bare", tmp_path / "out").predict(TEXTS)[1].embedding
    assert ours == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)


def test_mpnet_has_the_bias_of_every_offset(converted):
    original, folder = converted("mpnet")
    model, text = haltwise.load(folder), "Q" * 280
    assert len(model._loaded.modality.read(text).values) > 257
    assert max(originals.errors(model, original, [text, "spy"])) < 1e-4


@pytest.mark.parametrize("store", ["keep", "hide", "merge"])
@pytest.mark.parametrize(
    ("kind", "sources", "finer"),
    [("mpnet", TEXTS, {"segment": "word"}), ("registers-mean", PICTURES, {"segment_px": 4})],
)
def test_halting_by_segment_gives_what_masking_gives(converted, kind, sources, finer, store):
    loaded = haltwise.load(converted(kind)[1])._loaded
    modality, network = type(loaded.modality)(loaded.modality.options.model_copy(update=finer)), loaded.network
    modality.restore(loaded.states["modality"])
    network.core.options = replace(network.core.options, store=store)
    tokens = network.encoder(haltwise.Batch.of([modality.read(each) for each in sources]))
    depths, seen = torch.randint(1, 4, (3, 20), generator=torch.Generator().manual_seed(0)), {}

    def rule(running):
        seen[running.step] = running.pooled
        return forced_depths(depths)(running)

    masked, packed = (network.core(tokens, rule, execution=each) for each in ("masked", "packed"))
    assert len(packed.token_depths().unique()) == 3
    torch.testing.assert_close(packed.values, masked.values, atol=1e-4, rtol=1e-4)
    weights = list(network.core.block.parameters())
    gradients = (torch.autograd.grad(network.head(each).sum(), weights, retain_graph=True) for each in (packed, masked))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(seen[1], network.core(tokens, max_steps=1).pooled(), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "sources", "finer"),
    [("mpnet", TEXTS, {"modality.segment": "word"}), ("registers-mean", PICTURES, {"modality.segment_px": 4})],
)
def test_a_fine_tuned_one_exports(converted, tmp_path, kind, sources, finer):
    data, overrides = (sources * 8, ["a", "b"] * 12), {"trainer.max_steps": 2, "trace.curves": False, **finer}
    model = haltwise.train("classify", data, tmp_path / "model", init=converted(kind)[1], overrides=overrides)
    haltwise.export(tmp_path / "model", tmp_path / "export")
    ours, theirs = (each.predict(sources, threshold=1.0) for each in (haltwise.load(tmp_path / "export"), model))
    assert [vars(each) for each in ours] == approximately([vars(each) for each in theirs], 1e-4, 1e-4)


@pytest.mark.parametrize("variant", [{"num_classes": 0}, {"global_pool": "token", "fc_norm": True}])
def test_a_last_norm_that_no_head_needs_after_the_mean_serves_every_token(tmp_path, variant):
    kind = "registers-mean" if "num_classes" in variant else "timm-vit"
    model = haltwise.convert(originals.write(kind, tmp_path / "original", originals.TIMM | variant), tmp_path / "out")
    weights = originals.timm.create_model(f"local-dir:{tmp_path}/original", pretrained=True).fc_norm.weight
    assert torch.equal(model._loaded.network.core.read_out.weight, weights)


@pytest.mark.parametrize(
    ("variant", "lacking"),
    [
        ({"global_pool": "map"}, "pooling by attention"),
        ({"global_pool": "max"}, "pooling by max"),
        ({"pre_norm": True}, "norm before the first block"),
        ({"act_layer": "quick_gelu"}, "activation, QuickGELU"),
        ({"norm_layer": "rmsnorm"}, "kind of norm, RmsNorm"),
        (
            {"qk_norm": True, "pos_embed": "none"},
            "way of doing without learned positions and its norms on queries and keys",
        ),
    ],
)
def test_a_refusal_names_what_is_missing_and_nothing_else(tmp_path, variant, lacking):
    with pytest.raises(HaltwiseError, match=re.escape(f"we lack its {lacking}.")):
        haltwise.convert(originals.write("timm-vit", tmp_path / "original", originals.TIMM | variant), tmp_path / "out")


@pytest.mark.parametrize(("kind", "name"), [("distilbert", "distilbert"), ("mpnet", "mpnet"), ("mpnet", "own")])
def test_a_users_family_for_the_same_models_wins(converted, tmp_path, kind, name):
    original = converted(kind)[0]

    class Own(haltwise.Family):
        model_types = (kind,)

        def convert(self):
            raise HaltwiseError("the user's own")

        original = convert

    haltwise.register(name, Own)
    with pytest.raises(HaltwiseError, match="the user's own"):
        haltwise.convert(original, tmp_path)
