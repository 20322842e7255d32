# Transcribes a user's own speech. The format and the alphabet are inferred.
task: transcription
modality: {name: audio, centre: bands, warp: 0.1, stretch: 0.15, time_mask: 0.15, time_mask_ms: 100}
core: {dim: 128, dropout: 0.1, locality: 1.0}
halting: {gates: segment, max_drop: 0.01, options: {exit_growth: 1.0}}
data: {batch_size: 16}
trainer: {max_epochs: 150, max_time: 15m}
auto:
  audio:
    init: openai/whisper-tiny
    modality: {time_mask: 0.1}
    data: {batch_size: 8}
    optimizer: {pretrained_lr: 6.0e-5}
    trainer: {max_epochs: 20, check_val_every_n_epoch: 3}
    trace: {curves: false}
