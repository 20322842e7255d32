# The demo's single tunes. A token is 40 ms.
task: classification
modality: {name: audio, bands: 24, segment_ms: 40, stretch: 0, band_mask: 0, time_mask: 0}
encoder: {strides: [4]}
core: {dim: 64}
halting: {gates: input}
data: {batch_size: 32, validation_share: 0.12, test_share: 0.12}
optimizer: {matrix_lr: 8.0e-3}
trainer: {max_epochs: 6, max_time: 15s, check_val_every_n_epoch: 3}
tracking: {experiment: haltwise-demo}
