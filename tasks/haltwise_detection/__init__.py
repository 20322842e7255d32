"""Objects in an image: as labelled boxes, or as a class for every pixel."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("detection", "haltwise_detection.task:Detection")
    register("segmentation", "haltwise_detection.segmentation.task:Segmentation")


@haltwise.hookimpl
def register_readers(register: haltwise.Register) -> None:
    register("coco", "haltwise_detection.coco:CocoFiles")
    register("voc", "haltwise_detection.voc:VocFolder")
    register("yolo", "haltwise_detection.yolo:YoloFolder")
    register("masks", "haltwise_detection.segmentation.folders:MaskFolders")
