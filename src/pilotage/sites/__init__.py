"""Getting a pilot's job started somewhere, and hearing what became of it."""
