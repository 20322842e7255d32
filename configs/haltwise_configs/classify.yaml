# Classifies a user's own data. The modality, the format and the labels are inferred.
task: classification
trainer: {max_epochs: 40, max_time: 10m}
by_modality:
  text:
    task: {dropout: 0.1}
    trainer: {max_epochs: 15}
  image:
    core: {dim: 64, rotary: false}
    optimizer: {lr: 3.0e-3, matrix_lr: 8.0e-3}
  audio:
    core: {dim: 96, dropout: 0.1}
    data: {batch_size: 32}
  array:
    core: {dim: 64, dropout: 0.1}
    data: {batch_size: 32}
  video:
    core: {dim: 64}
    halting: {gates: segment}
    data: {batch_size: 16}
auto:
  text:
    init: sentence-transformers/all-MiniLM-L6-v2
    modality: {drop_rate: 0.05}
    core: {exit_ratio: 1.0}
    halting: {gates: input, options: {distillation: 1.0, full_share: 0.4, warmup: 0.1}}
    data: {batch_size: 32}
    optimizer: {pretrained_lr: 3.0e-4}
    trainer: {max_epochs: 8}
  image:
    init: facebook/dinov2-small
    modality: {size: 140, crop: 1.0, flip: true}
    core: {exit_ratio: 0.25}
    halting: {gates: input, max_drop: 0.01, options: {distillation: 1.0, full_share: 0.4, warmup: 0.1}}
    data: {batch_size: 16}
    optimizer: {lr: 1.0e-3, pretrained_lr: 4.0e-5}
    trainer: {max_epochs: 10, precision: auto}
    trace: {curves: false}
