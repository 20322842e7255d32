"""A detector of ours beside one of torchvision's on timm's pretrained ResNet-18, trained as long.

Run on an idle machine:

    python tests/benchmarks/detector_peer.py MODEL DATA FOLDER [--kind fcos|faster] [--minutes 30] [--split test]

The peer is trained into FOLDER, or found there. It has our splits, our augmentation, our scoring, bfloat16
where ours trains in that, and the images' own resolution.
Both are timed from decoded images to boxes, taking turns, and each at its best batch size.
"""

import argparse
import random
import time
from collections import OrderedDict
from itertools import pairwise
from pathlib import Path

import timm
import torch
from torchvision.models.detection import FCOS, FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign
from torchvision.transforms.v2.functional import pil_to_tensor

import haltwise
from haltwise.config.layers import read_layers
from haltwise.evaluation.timing import time_runs
from haltwise.inference.datasets import split_store
from haltwise.registry.registry import Registry
from haltwise.training.optimizer import learning_rate_factor
from haltwise.training.preparation import prepare

STRIDES, CHANNELS, BATCH = (8, 16, 32), 96, 4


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


def detector(kind, classes, size):
    """With light heads and few proposals, which on a CPU buy more in updates than they lose."""
    sizes = {"min_size": size, "max_size": size}
    if kind == "fcos":
        anchors = AnchorGenerator([(each,) for each in STRIDES], [(1.0,)] * len(STRIDES))
        head = FCOSHead(CHANNELS, 1, classes + 1, num_convs=2)
        return FCOS(Backbone(), classes + 1, anchor_generator=anchors, head=head, score_thresh=0.05, **sizes)
    return FasterRCNN(
        Backbone(),
        classes + 1,
        rpn_anchor_generator=AnchorGenerator([(2 * s, 3 * s) for s in STRIDES], [(0.5, 1, 2)] * len(STRIDES)),
        box_roi_pool=MultiScaleRoIAlign(list(map(str, STRIDES)), 7, 2),
        rpn_post_nms_top_n_train=300,
        rpn_post_nms_top_n_test=50,
        box_batch_size_per_image=64,
        box_score_thresh=0.01,
        **sizes,
    )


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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "data", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--kind", choices=("fcos", "faster"), default="fcos")
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--rate", type=float, default=6e-4)
    parser.add_argument("--split", default="test")
    arguments = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    stream = prepare(read_layers("detect", {"modality.size_limits": [128, 640]}), arguments.data, Registry(()))
    labels, size = stream.loaded.states["task"]["labels"], stream.loaded.states["modality"]["size"]
    peer = detector(arguments.kind, len(labels), size).to(memory_format=torch.channels_last)
    if not (weights := arguments.folder / f"{arguments.kind}.pt").exists():
        train(peer, stream, 60 * arguments.minutes, arguments.rate)
        arguments.folder.mkdir(parents=True, exist_ok=True)
        torch.save(peer.state_dict(), weights)
    peer.load_state_dict(torch.load(weights))
    peer, ours = folded(peer), haltwise.load(arguments.model, device="cpu")

    @torch.inference_mode()
    def answers(images):
        found = peer([pil_to_tensor(each.convert("RGB")) / 255 for each in images])
        plain = ({key: value.tolist() for key, value in each.items()} for each in found)
        return [each | {"labels": [labels[index - 1] for index in each["labels"]]} for each in plain]

    loaded, store = ours._loaded, split_store(ours, arguments.data, arguments.split)
    theirs = [answers([loaded.modality.decode(each.source)])[0] for each in store.examples]
    metrics = {"haltwise": haltwise.evaluate(ours, arguments.data, split=arguments.split)["metrics"]}
    metrics[arguments.kind] = loaded.task.metrics(theirs, store.targets)
    runs = {"haltwise": (loaded, loaded.policy), arguments.kind: answers}
    times = {each: time_runs(runs, store, range(len(store)), each, 1)[0] for each in (1, 8, 32)}
    for name, found in metrics.items():
        speeds = ", ".join(f"{1000 * each[name].seconds / len(store):.1f} ms at {n}" for n, each in times.items())
        print(f"{name:10} mAP50 {found['map50']:.3f}, mAP {found['map']:.3f}; {speeds}")


if __name__ == "__main__":
    main()
