"""What users write, checked once at the edge and turned into frozen values."""
