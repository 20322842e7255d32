# Road signs in street scenes, from scratch. Most tiles take one step, and those round a sign take them all.
extends: detect
task: {paste: 8}
modality: {size: 400, segment_px: 16, colour: 0.4}
core: {dim: 128, heads: 2, mlp_ratio: 3, max_steps: 6, store: hide}
halting: {objective: cascade}
data: {batch_size: 4}
optimizer: {matrix_lr: 6.0e-3}
trainer: {max_epochs: null, max_time: 30m, check_val_every_n_epoch: 10}
trace: {curves: false}
