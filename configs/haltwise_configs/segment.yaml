# Gives each pixel of a user's own images a class. The format and the classes are inferred.
task: segmentation
modality:
  {name: image, size_limits: [64, 256], keep_aspect: true, segment_px: 16, flip: true, shift: 0.1, zoom: 0.3, colour: 0.2}
encoder: {name: image_conv, strides: [2, 2, 2, 2], width: 16, positions: false}
core: {dim: 96, locality: 1.0}
halting: {gates: segment, max_drop: 0.01, options: {exit_growth: 2.0}}
data: {batch_size: 8}
optimizer: {matrix_lr: 8.0e-3}
trainer: {max_epochs: 100, max_time: 15m}
auto:
  image:
    init: facebook/dinov2-small
    freeze: [encoder]
    modality: {size: 280, segment_px: 28}
    core: {min_steps: 2, max_steps: 8, backprop_steps: 4, exit_ratio: 0.25, last_exit: true}
    halting: {choose_cap: true, options: {full_share: 0.3, warmup: 0.1}}
    data: {batch_size: 4}
    optimizer: {pretrained_lr: 4.0e-5}
    trainer: {precision: auto, check_val_every_n_epoch: 2}
    trace: {curves: false}
