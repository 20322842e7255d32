# The demo's handwritten digits: 16 patches of 2 pixels, in four tiles.
task: classification
modality: {name: image, segment_px: 4, shift: 0}
encoder: {name: image_patches, patch_px: 2}
core: {dim: 64, rotary: false}
data: {validation_share: 0.2, test_share: 0.2}
trainer: {max_epochs: 20, max_time: 20s, check_val_every_n_epoch: 4}
tracking: {experiment: haltwise-demo}
