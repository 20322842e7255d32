"""Classification: one label for each input, several, or one for each word or place. And regression."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("classification", "haltwise_classification.task:Classification")
    register("multilabel", "haltwise_classification.multilabel:MultiLabel")
    register("regression", "haltwise_classification.regression:Regression")
    register("tagging", "haltwise_classification.tagging:Tagging")


@haltwise.hookimpl
def register_readers(register: haltwise.Register) -> None:
    register("class_folders", "haltwise_classification.folders:ClassFolders")
    register("idx", "haltwise_classification.idx:IdxFiles")
    register("conll", "haltwise_classification.conll:Conll")
