"""Classification: one label for each input."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("classification", "haltwise_classification.task:Classification")


@haltwise.hookimpl
def register_readers(register: haltwise.Register) -> None:
    register("class_folders", "haltwise_classification.folders:ClassFolders")
    register("idx", "haltwise_classification.idx:IdxFiles")
