# Spoken digits: the Free Spoken Digit Dataset.
task: classification
modality: audio
core: {dim: 96, dropout: 0.1}
data: {batch_size: 32}
trainer: {max_epochs: 40, max_time: 13m}
