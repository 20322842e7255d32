# Softmax against average-hard attention: on a problem that averages, and on one that picks.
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
    core.attention: [softmax, average_hard]
