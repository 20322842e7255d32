"""Makes a pretrained model faster: `haltwise accelerate`."""
