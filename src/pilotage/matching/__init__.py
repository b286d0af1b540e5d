"""Which slots suit a need, and what in them is free. Nothing here does I/O."""
