"""From a head's output to answers, in NumPy. haltwise's own tasks decode through these too."""
