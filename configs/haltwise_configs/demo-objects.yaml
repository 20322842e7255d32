# A small detector.
extends: detect
modality: {segment_px: 16, shift: 0, zoom: 0, colour: 0}
encoder: {width: 16}
core: {dim: 64}
trainer: {max_epochs: 8, max_time: 40s, check_val_every_n_epoch: 2}
tracking: {experiment: haltwise-demo}
