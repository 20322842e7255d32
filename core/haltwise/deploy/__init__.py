"""The model folder, and prediction from it. Nothing here imports Lightning or MLflow."""
