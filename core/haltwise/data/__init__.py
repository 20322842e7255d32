"""Examples, splits and batches, with no knowledge of any modality."""
