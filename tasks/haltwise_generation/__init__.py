"""Writing text: after an input of any modality, or as a language model."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("generation", "haltwise_generation.task:Generation")
    register("language_model", "haltwise_generation.language:LanguageModel")


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("prompt", "haltwise_generation.prompt:Prompt")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("prompt", "haltwise_generation.prompt:NoPrefix")


@haltwise.hookimpl
def register_readers(register: haltwise.Register) -> None:
    register("passages", "haltwise_generation.passages:Passages")
