"""The Ray engine for Pilotage. It has no public names: use ``Session(engine="ray")``."""
