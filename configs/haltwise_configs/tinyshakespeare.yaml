# Characters of Shakespeare. The last tenth of the file is the test split.
extends: generate
task: language_model
modality: prompt
core: {dim: 160, mlp_ratio: 4.0}
data: {batch_size: 8, reader: passages, options: {validation_share: 0.025}}
trainer: {max_epochs: 8, max_time: 16m}
