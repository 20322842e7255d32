"""Speech recognition, and any other transcription of a sequence, by CTC."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("transcription", "haltwise_asr.task:Transcription")
    register("whisper", "haltwise_asr.whisper:WhisperTranscription")


@haltwise.hookimpl
def register_readers(register: haltwise.Register) -> None:
    register("librispeech", "haltwise_asr.librispeech:LibriSpeech")


@haltwise.hookimpl
def register_stop_rules(register: haltwise.Register) -> None:
    register("blank", "haltwise_asr.blank:Blank")
