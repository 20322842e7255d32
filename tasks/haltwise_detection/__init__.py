"""Object detection: labelled boxes in an image."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("detection", "haltwise_detection.task:Detection")


@haltwise.hookimpl
def register_readers(register: haltwise.Register) -> None:
    register("coco", "haltwise_detection.coco:CocoFiles")
    register("voc", "haltwise_detection.voc:VocFolder")
    register("yolo", "haltwise_detection.yolo:YoloFolder")
