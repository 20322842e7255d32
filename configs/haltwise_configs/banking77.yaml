# Banking77's intents, from scratch.
task: {name: classification, dropout: 0.1}
modality: {name: text, vocabulary_size: 1500}
optimizer: {matrix_lr: 3.0e-3, embedding_lr: 3.0e-2}
trainer: {max_epochs: 12, max_time: 13m}
