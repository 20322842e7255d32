# Gives each input a number, or several.
extends: classify
task: regression
