"""The recurrent core, in plain PyTorch. Start reading at `core`."""
