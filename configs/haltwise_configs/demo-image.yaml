# A small classifier of pictures of 8 by 8 pixels: 16 patches, in four tiles.
task: classification
modality: {name: image, segment_px: 4, shift: 0}
encoder: {name: image_patches, patch_px: 2}
core: {dim: 64, rotary: false}
data: {validation_share: 0.2, test_share: 0.2}
trainer: {max_epochs: 20, max_time: 30s}
tracking: {experiment: haltwise-demo}
