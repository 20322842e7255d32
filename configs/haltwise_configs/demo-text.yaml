# A small classifier of short texts. Each word is one token, and none may be dropped or split.
task: classification
modality: {name: text, lowercase: false, split_rate: 0, drop_rate: 0}
encoder: {dropout: 0}
core: {dim: 64}
halting: {gates: input}
data: {batch_size: 128, validation_share: 0.05, test_share: 0.05}
optimizer: {matrix_lr: 8.0e-3}
trainer: {max_epochs: 4, max_time: 75s}
tracking: {experiment: haltwise-demo}
