# Entailment between SICK's pairs of sentences, from MiniLM's six layers.
init: sentence-transformers/all-MiniLM-L6-v2
task: classification
modality: {name: text, drop_rate: 0}
core: {exit_ratio: 1.0}
halting: {gates: input, options: {distillation: 1.0, full_share: 0.4, warmup: 0.1}}
data: {batch_size: 32}
optimizer: {pretrained_lr: 1.0e-4}
trainer: {max_epochs: 8, max_time: 10m}
