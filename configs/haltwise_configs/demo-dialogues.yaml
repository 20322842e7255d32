# The demo's slow tunes between long pauses.
extends: demo-speech
modality: {segment_ms: 80}
encoder: {strides: [4]}
core: {dim: 128, max_steps: 3}
halting: {max_drop: 0.02, options: {exit_growth: 2.0, full_share: 0.3}}
data: {validation_share: 0.13, test_share: 0.08}
trainer: {max_epochs: null, max_time: 40s, check_val_every_n_epoch: 10}
auto: {audio: {init: null}}
