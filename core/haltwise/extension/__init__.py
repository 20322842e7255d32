"""What plugins implement, and how haltwise finds them."""
