"""Tables, manifests and arrays."""
