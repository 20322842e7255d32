# Written steps against depth, on words over S5. Tags give a looped model the same lessons as written steps do.
extends: probe
problem: s5
core: {locality: 1.0}
halting: {objective: fixed}
probe:
  train_length: 10
  train_examples: 24000
  validation_examples: 50
  test_lengths: [10, 15, 20]
  grid:
    model:
      answer at depth 2: {problem.form: written, core.max_steps: 2}
      steps at depth 2: {problem.form: steps, core.max_steps: 2}
      tags at depth 2: {core.max_steps: 2}
      tags looped:
        core: {max_steps: 20, cap: linear}
        halting: {objective: supervised, threshold: 0.98}
