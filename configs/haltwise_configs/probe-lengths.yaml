# Length generalisation: a looped model against fixed depths, whose blocks have about as many weights.
# On other seeds, the stacks did best with every exit trained, the norm before each layer, and a higher rate.
extends: probe
problem: pointers
core: {rotary: false, norm: before, injection: false}
halting: {threshold: 1}
optimizer: {matrix_lr: 0.008}
probe:
  train_examples: 25000
  validation_examples: 100
  grid:
    model:
      looped:
        core: {max_steps: 20, cap: linear, cap_rate: 0.625, norm: after, injection: true}
        halting: {threshold: 0.98}
        optimizer: {matrix_lr: 0.004}
      unshared 2x48: {core: {dim: 48, max_steps: 2, schedule: AB}}
      unshared 4x32: {core: {dim: 32, max_steps: 4, schedule: ABCD}}
      unshared 8x24: {core: {dim: 24, max_steps: 8, schedule: ABCDEFGH}}
      unshared 16x16: {core: {dim: 16, max_steps: 16, schedule: ABCDEFGHIJKLMNOP}}
