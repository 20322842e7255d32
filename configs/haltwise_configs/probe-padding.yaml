# Filler tokens at a fixed depth: a problem that more width can solve, and one that needs depth.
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
        core: {max_steps: 2, locality: 1.0}
        probe: {shortest: 6, train_length: 10, test_lengths: [10, 20], test_examples: 200, train_examples: 24000}
      connectivity: {problem: connectivity, core.rotary: false}
    core.fillers: [0, 24]
