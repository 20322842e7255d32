# The CMU Census database again, from a pretrained Whisper. Its padding halts in training too.
extends: transcribe
init: openai/whisper-tiny
task: {name: whisper, language: en}
modality: {time_mask: 0.1}
data: {batch_size: 8}
optimizer: {pretrained_lr: 6.0e-5}
trainer: {max_epochs: null, max_time: 20m, check_val_every_n_epoch: 3}
trace: {curves: false}
