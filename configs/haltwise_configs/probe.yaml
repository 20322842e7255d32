# What every probe starts from: a small looped model, whose inputs halt whole. Name a problem, and give a grid.
probe: {}
core: {dim: 64, heads: 2, max_steps: 8, norm: after, injection: true, step_embedding: false}
halting: {gates: input, max_drop: 0}
data: {batch_size: 32}
trainer: {max_epochs: 1}
tracking: {experiment: haltwise-probes}
trace: {examples: 0, curves: false}
