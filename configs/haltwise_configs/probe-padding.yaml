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
      parity: {problem: parity}
      connectivity: {problem: connectivity, core.rotary: false}
    core.fillers: [0, 24]
