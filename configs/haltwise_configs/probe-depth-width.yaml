# Depth against width, with about as many weights in the blocks: one look-up among many, against a chain of look-ups.
extends: probe
core: {rotary: false}
halting: {threshold: 1}
probe:
  train_examples: 16000
  validation_examples: 100
  test_lengths: [16, 32]
  grid:
    kind:
      recall: {problem: {name: recall, names: 200}}
      pointers: {problem: pointers}
    model:
      1x64: {core: {dim: 64, max_steps: 1}}
      4x32: {core: {dim: 32, max_steps: 4, schedule: ABCD}}
      8x24: {core: {dim: 24, max_steps: 8, schedule: ABCDEFGH}}
