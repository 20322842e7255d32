# The demo's single tunes.
extends: demo-audio
data: {batch_size: 32, validation_share: 0.12, test_share: 0.12}
trainer: {max_time: 15s, check_val_every_n_epoch: 3}
