extends: classify
requires: [haltwise-timeseries]
modality: timeseries
core: {dim: 64, dropout: 0.1}
data: {batch_size: 16, validation_share: 0.2}
trainer: {max_epochs: 30, max_time: 2m}
