# Road signs in street scenes, from DINOv2-small. Background tiles leave early, which pays for a finer grid.
init: facebook/dinov2-small
freeze: [encoder]
task: {name: detection, paste: 4, min_score: 0.01}
modality:
  {name: image, size: 448, crop: null, keep_aspect: true, segment_px: 28, flip: true, shift: 0.1, zoom: 0.3, colour: 0.4}
core: {max_steps: 9, backprop_steps: 5, store: hide, exit_ratio: 0.25, last_exit: true}
halting: {objective: cascade, gates: segment, max_drop: 0.01, choose_cap: true}
data: {batch_size: 4}
optimizer: {pretrained_lr: 4.0e-5}
trainer: {max_time: 30m, precision: auto, check_val_every_n_epoch: 8}
trace: {curves: false}
