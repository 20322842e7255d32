# Puts a query's passages in order.
task: ranking
modality: {name: text, segment: input, drop_rate: 0}
data: {batch_size: 16}
trainer: {max_epochs: 15, max_time: 10m}
auto:
  text:
    init: cross-encoder/ms-marco-MiniLM-L6-v2
    optimizer: {pretrained_lr: 3.0e-5}
    trainer: {max_epochs: 2, precision: auto}
