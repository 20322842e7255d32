"""A model behind HTTP, with inputs batched by the block that they need next."""
