# Written steps against depth. Tags teach the looped model the intermediate results, as written steps do.
extends: probe
halting: {objective: fixed}
probe:
  validation_examples: 50
  test_examples: 300
  grid:
    kind:
      s5: {problem: s5, core.locality: 1.0, probe: {train_length: 8, train_examples: 40000, test_lengths: [8, 12, 16]}}
      pointers: {problem: pointers, probe: {train_length: 12, train_examples: 24000, test_lengths: [12, 18, 24]}}
    model:
      answer at depth 2: {problem.form: written, core.max_steps: 2}
      steps at depth 2: {problem.form: steps, core.max_steps: 2}
      tags looped:
        core: {max_steps: 16, cap: linear}
        halting: {objective: supervised, threshold: 0.98}
