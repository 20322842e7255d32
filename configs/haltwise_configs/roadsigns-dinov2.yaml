# Road signs in street scenes, from DINOv2-small. Background tiles leave early, and are hidden.
extends: detect
init: auto
task: {min_score: 0.01}
trainer: {max_epochs: null, max_time: 30m}
