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
