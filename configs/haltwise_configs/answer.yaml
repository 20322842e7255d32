# Finds the answer to a question in its context.
task: question_answering
modality: {name: text, segment: sentence, max_tokens: 384, drop_rate: 0}
core: {locality: 1.0, store: hide, pinned: true}
halting: {gates: segment}
data: {batch_size: 16}
trainer: {max_epochs: 15, max_time: 10m}
auto:
  text:
    init: distilbert/distilbert-base-cased-distilled-squad
    core: {exit_ratio: 0.25}
    trainer: {max_epochs: 3, precision: auto}
