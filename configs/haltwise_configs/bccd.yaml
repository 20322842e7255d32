# Blood cells under a microscope.
extends: detect
task: {min_score: 0.01}
modality: {flip_vertical: true}
halting: {options: {exit_growth: 3.0}}
trainer: {max_epochs: 130, max_time: 19m, check_val_every_n_epoch: 10}
