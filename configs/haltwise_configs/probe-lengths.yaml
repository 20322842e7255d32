# Length generalisation: a looped model against fixed depths, whose blocks have about as many weights.
# The stacks run to their end, but every exit is trained, which served them better than training the last alone.
extends: probe
problem: pointers
core: {rotary: false}
halting: {threshold: 1}
probe:
  train_examples: 25000
  validation_examples: 100
  grid:
    model:
      looped:
        core: {max_steps: 20, cap: linear, cap_rate: 0.625}
        halting: {threshold: 0.98}
      unshared 2x48: {core: {dim: 48, max_steps: 2, schedule: AB}}
      unshared 4x32: {core: {dim: 32, max_steps: 4, schedule: ABCD}}
      unshared 8x24: {core: {dim: 24, max_steps: 8, schedule: ABCDEFGH}}
      unshared 16x16: {core: {dim: 16, max_steps: 16, schedule: ABCDEFGHIJKLMNOP}}
