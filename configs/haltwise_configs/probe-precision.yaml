# Few bits: a problem that must count, and one that need only match.
extends: probe
core: {max_steps: 2}
halting: {objective: fixed}
probe:
  train_length: 12
  train_examples: 16000
  validation_examples: 100
  test_lengths: [12, 24]
  grid:
    kind:
      parity:
        problem: parity
        core: {max_steps: 3, locality: 1.0}
        probe: {shortest: 6, train_length: 10, test_lengths: [10, 20], test_examples: 200, train_examples: 24000}
      recall: {problem: recall, core.rotary: false}
    core.bits: [1, 3, null]
