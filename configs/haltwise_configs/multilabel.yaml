# Gives each input any number of labels.
extends: classify
task: multilabel
