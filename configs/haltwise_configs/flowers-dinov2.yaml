# Five kinds of flowers, from DINOv2-small at 140 pixels.
init: facebook/dinov2-small
task: classification
modality: {name: image, size: 140, crop: 1.0, flip: true}
core: {exit_ratio: 0.25}
halting: {gates: input, max_drop: 0.02, options: {distillation: 1.0, full_share: 0.4, warmup: 0.1}}
data: {batch_size: 16, validation_share: 0.15}
optimizer: {lr: 1.0e-3, pretrained_lr: 4.0e-5}
trainer: {max_epochs: 6, max_time: 18m}
trace: {curves: false}
