# The demo's handwritten digits.
extends: demo-image
trainer: {max_time: 20s, check_val_every_n_epoch: 4}
