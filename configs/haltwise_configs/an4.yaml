# The CMU Census database: letters, numbers and dates. Most words are one unit, so a token can be 80 ms.
extends: transcribe
task: {vocabulary_size: 200}
modality: {segment_ms: 320}
encoder: {strides: [2, 2, 2], width: 96}
core: {dim: 192, mlp_ratio: 3}
halting: {options: {exit_growth: 2.0, full_share: 0.35}}
optimizer: {matrix_lr: 5.0e-3}
trainer: {max_epochs: 66, max_time: 18m, check_val_every_n_epoch: 11}
