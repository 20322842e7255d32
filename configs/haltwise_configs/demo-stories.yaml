# The demo's board game amid prose. Each word is one token, and none may be dropped or split.
task: {name: tagging, per: segment}
modality: {name: text, segment: spaced, split_rate: 0, drop_rate: 0}
encoder: {dropout: 0}
core: {dim: 192, locality: 1.0}
stop_rule: confidence  # A minute is too short for a gate to learn this game.
halting: {max_drop: 0.01, options: {exit_growth: 2.0, full_share: 0.3, lowest_threshold: 0.9}}
data: {batch_size: 16, validation_share: 0.05, test_share: 0.05}
optimizer: {matrix_lr: 8.0e-3}
trainer: {max_epochs: null, max_time: 55s, check_val_every_n_epoch: 10}
tracking: {experiment: haltwise-demo}
