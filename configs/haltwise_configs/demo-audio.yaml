# A small classifier of short sounds. A token is 40 ms.
task: classification
modality: {name: audio, bands: 24, segment_ms: 40, stretch: 0, band_mask: 0, time_mask: 0}
encoder: {strides: [4]}
core: {dim: 64}
halting: {gates: input}
data: {batch_size: 128, validation_share: 0.07, test_share: 0.07}
optimizer: {matrix_lr: 8.0e-3}
trainer: {max_epochs: 6, max_time: 75s}
tracking: {experiment: haltwise-demo}
