# The demo's thin outlines in large pictures, under the cascade.
extends: demo-objects
encoder: {width: 8}
core: {dim: 160, max_steps: 3, store: hide}
halting: {objective: cascade}
data: {batch_size: 4}
trainer: {max_epochs: null, max_time: 35s, check_val_every_n_epoch: 10}
auto: {image: {init: null}}
