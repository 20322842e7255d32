"""The model folder, and the one path from input to result. Nothing here imports Lightning or MLflow."""
