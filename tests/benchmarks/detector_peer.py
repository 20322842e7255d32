"""Our detector from DINOv2 beside torchvision's FCOS on timm's pretrained ResNet-18, trained as long.

The peer has our splits, our augmentation, our scoring, bfloat16 where ours trains in that, and the images' own
resolution. In trials of four minutes, Faster R-CNN was level with it on validation.
Both are timed in float32, from decoded images to boxes, taking turns.
"""

import random
import time
from collections import OrderedDict
from itertools import pairwise

import timm
import torch
from detectors import dinov2
from harness import ratio
from racing import quality
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import FeaturePyramidNetwork
from torchvision.transforms.v2.functional import pil_to_tensor

from haltwise.config.layers import read_layers
from haltwise.evaluation.scoring import run_depth
from haltwise.evaluation.timing import time_runs
from haltwise.inference.datasets import split_store
from haltwise.registry.registry import Registry
from haltwise.training.optimizer import learning_rate_factor
from haltwise.training.preparation import prepare
from haltwise_runtime.policy import Outcome

STRIDES, CHANNELS, BATCH, RATE = (8, 16, 32), 96, 4, 6e-4


class Backbone(torch.nn.Module):
    out_channels = CHANNELS

    def __init__(self):
        super().__init__()
        self.body = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True, out_indices=(2, 3, 4))
        self.pyramid = FeaturePyramidNetwork(self.body.feature_info.channels(), CHANNELS)

    def forward(self, images):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.training and torch.cpu._is_avx512_bf16_supported()):
            maps = self.body(images.contiguous(memory_format=torch.channels_last))
            maps = self.pyramid(OrderedDict(zip(map(str, STRIDES), maps, strict=True)))
        return OrderedDict((name, each.float()) for name, each in maps.items())


def detector(classes, size):
    """With a light head, which on a CPU buys more in updates than it loses."""
    anchors = AnchorGenerator([(each,) for each in STRIDES], [(1.0,)] * len(STRIDES))
    head, sizes = FCOSHead(CHANNELS, 1, classes + 1, num_convs=2), {"min_size": size, "max_size": size}
    return FCOS(Backbone(), classes + 1, anchor_generator=anchors, head=head, score_thresh=0.05, **sizes)


def train(peer, stream, seconds, rate):
    store, task, started = stream.train, stream.loaded.task, time.monotonic()
    optimizer, order = torch.optim.AdamW(peer.train().parameters(), rate, weight_decay=0.05, fused=True), []
    while (progress := (time.monotonic() - started) / seconds) < 1:
        order, images, targets = order[BATCH:] or random.sample(range(len(store)), len(store)), [], []
        for index in order[:BATCH]:
            sample = stream.loaded.modality.augment(task.attach(store.targets[index], store.whole(index)))
            truth = task.encode(store.targets[index], sample)
            images.append(sample.values.permute(2, 0, 1) / 255)
            targets.append({"boxes": truth.boxes[~truth.is_ignored], "labels": truth.labels[~truth.is_ignored] + 1})
        optimizer.param_groups[0]["lr"] = rate * learning_rate_factor(progress, 0.05)
        sum(peer(images, targets).values()).backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def folded(peer):
    """With its batch norms inside their convolutions, as it would be deployed."""
    for block in peer.eval().backbone.body.modules():
        children = list(block.named_children())
        for (name, first), (next_name, second) in pairwise(children):
            if isinstance(first, torch.nn.Conv2d) and isinstance(second, torch.nn.BatchNorm2d):
                setattr(block, name, torch.nn.utils.fuse_conv_bn_eval(first, second))
                setattr(block, next_name, torch.nn.Identity())
    return peer.to(memory_format=torch.channels_last)


def detection_peer(harness):
    """Each side's time is at its best batch size."""
    ours, data = dinov2(harness), harness.data / "roadsigns"
    random.seed(0)
    torch.manual_seed(0)
    stream = prepare(read_layers("detect", {"modality.size_limits": [128, 640]}), data, Registry(()))
    labels, size = stream.loaded.states["task"]["labels"], stream.loaded.states["modality"]["size"]
    peer, loaded = detector(len(labels), size).to(memory_format=torch.channels_last), ours._loaded
    if not (weights := harness.folder / "fcos.pt").exists():
        train(peer, stream, loaded.config.trainer.max_time, RATE)
        torch.save(peer.state_dict(), weights)
    peer.load_state_dict(torch.load(weights))
    peer = folded(peer)

    @torch.inference_mode()
    def answers(images):
        found = peer([pil_to_tensor(each.convert("RGB")) / 255 for each in images])
        plain = ({key: value.tolist() for key, value in each.items()} for each in found)
        return [each | {"labels": [labels[index - 1] for index in each["labels"]]} for each in plain]

    store = split_store(ours, data, "test")
    theirs = [Outcome(answers([loaded.modality.decode(each.source)])[0], [1], [1], None) for each in store.examples]
    outcomes = {"peer": theirs, "halting": run_depth(loaded, store, loaded.policy, 32, "Scoring")}
    runs, seconds = {"peer": answers, "halting": (loaded, loaded.policy)}, {"peer": [], "halting": []}
    for start in range(0, len(store), 32):
        tries = [time_runs(runs, store, range(len(store))[start : start + 32], each, 1)[0] for each in (1, 8, 32)]
        for name, taken in seconds.items():
            taken.append(min(each[name].seconds for each in tries))
    ms = {name: 1000 * sum(each) / len(store) for name, each in seconds.items()}
    return {
        "metric": loaded.task.metric,
        "examples": len(store),
        "rows": {name: quality(loaded.task, each, theirs, store.targets) for name, each in outcomes.items()},
        "speeds": {"best": {"ms": ms, "against": {"peer": ratio(seconds["peer"], seconds["halting"])}}},
    }
