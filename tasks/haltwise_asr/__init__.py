"""Speech recognition, and any other transcription of a sequence, by CTC."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("transcription", "haltwise_asr.task:Transcription")


@haltwise.hookimpl
def register_readers(register: haltwise.Register) -> None:
    register("librispeech", "haltwise_asr.librispeech:LibriSpeech")
