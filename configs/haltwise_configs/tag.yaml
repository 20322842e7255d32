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
