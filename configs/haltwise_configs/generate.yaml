# Writes text. A table of inputs and targets trains sequence to sequence, and plain text trains a language model.
task: generation
core: {locality: 1.0}
halting: {gates: segment, max_drop: 0.01, options: {exit_growth: 2.0, lowest_threshold: 0.8}}
data: {batch_size: 32}
trainer: {max_epochs: 40, max_time: 15m}
by_modality:
  prompt:
    task: language_model
    core: {mlp_ratio: 4.0}
    data: {batch_size: 8}
    trainer: {max_epochs: 15}
  text:
    modality: {vocabulary: bytes, lowercase: false, drop_rate: 0}
    encoder: {dropout: 0}
  audio:
    core: {dropout: 0.1}
