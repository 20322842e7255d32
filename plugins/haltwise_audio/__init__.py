"""Audio, as log-mel frames or as a waveform."""

import haltwise


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("audio", "haltwise_audio.modality:Audio")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("audio_conv", "haltwise_audio.encoder:FrameConv")
    register("audio_wav2vec2", "haltwise_audio.wav2vec2_encoder:WaveConv")
    register("audio_whisper", "haltwise_audio.whisper_encoder:WhisperConv")


@haltwise.hookimpl
def register_families(register: haltwise.Register) -> None:
    register("wav2vec2", "haltwise.pretrained.speech:Wav2Vec2")
    register("whisper", "haltwise.pretrained.whisper:Whisper")
