"""From files and objects to samples, in NumPy. haltwise's own modalities read through these too."""
