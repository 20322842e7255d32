# The CMU Census database: letters, numbers and dates. Most words are one unit, so a token can be 80 ms.
extends: transcribe
task: {vocabulary_size: 200}
modality: {segment_ms: 320}
encoder: {strides: [2, 2, 2], width: 112}
core: {dim: 144}
halting: {options: {exit_growth: 2.0, full_share: 0.35}}
optimizer: {matrix_lr: 6.0e-3}
trainer: {max_epochs: 110, max_time: 19m, check_val_every_n_epoch: 10}
