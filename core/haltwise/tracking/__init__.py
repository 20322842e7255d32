"""MLflow, behind a spool that survives a dead server or a killed run."""
