# Finds objects in a user's own images. The format and the classes are inferred.
task: detection
modality:
  {name: image, size_limits: [128, 320], keep_aspect: true, segment_px: 32, flip: true, shift: 0.1, zoom: 0.3, colour: 0.2}
encoder: {name: image_conv, strides: [2, 2, 2, 2], width: 16, positions: false}
core: {dim: 96, locality: 1.0}
halting: {gates: segment, options: {exit_growth: 1.0}}
data: {batch_size: 8}
trainer: {max_epochs: 150, max_time: 15m}
