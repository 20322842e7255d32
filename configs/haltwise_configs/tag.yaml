# Labels each word of a text, or each place of a sequence.
extends: classify
task: tagging
core: {locality: 1.0, rotary: true}
halting: {gates: segment}
by_modality:
  text:
    task: {per: segment, dropout: 0.1}
    modality: {segment: spaced, lowercase: false, drop_rate: 0.03}
    data: {batch_size: 32}
  image:
    task: {per: segment}
auto:
  text:
    init: google-bert/bert-base-cased
    modality: {drop_rate: 0}
    core: {exit_ratio: 0.25}
    halting: {gates: segment}
    data: {batch_size: 16}
    optimizer: {pretrained_lr: 5.0e-5}
    trainer: {max_epochs: 5, precision: auto}
  image:
    init: null
