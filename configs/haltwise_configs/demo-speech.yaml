# A small transcriber.
extends: transcribe
task: {dropout: 0}
modality: {bands: 32, warp: 0, stretch: 0, band_mask: 0, time_mask: 0}
core: {dim: 64, dropout: 0}
optimizer: {matrix_lr: 8.0e-3}
trainer: {max_epochs: 10, max_time: 40s}
tracking: {experiment: haltwise-demo}
