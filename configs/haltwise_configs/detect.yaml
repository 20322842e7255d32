# Finds objects in a user's own images. The format and the classes are inferred.
task: detection
modality:
  {name: image, size_limits: [128, 320], keep_aspect: true, segment_px: 32, flip: true, shift: 0.1, zoom: 0.3, colour: 0.2}
encoder: {name: image_conv, strides: [4, 2, 2], width: 24, positions: false}
core: {dim: 96, locality: 1.0}
halting: {gates: segment, max_drop: 0.01, options: {exit_growth: 2.0}}
data: {batch_size: 8}
optimizer: {matrix_lr: 8.0e-3}
trainer: {max_epochs: 100, max_time: 15m}
auto:
  image:
    init: facebook/dinov2-small
    freeze: [encoder]  # With `backprop_steps`, so are the first four layers. Training those too wrecked the features.
    task: {paste: 4}
    modality: {size: 336, segment_px: 28, colour: 0.4}
    core: {max_steps: 9, backprop_steps: 5, store: hide, exit_ratio: 0.25, last_exit: true}
    halting: {objective: cascade, choose_cap: true}
    data: {batch_size: 4}
    optimizer: {pretrained_lr: 4.0e-5}
    trainer: {precision: auto, check_val_every_n_epoch: 4}
    trace: {curves: false}
