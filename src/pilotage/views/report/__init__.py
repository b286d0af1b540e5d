"""The run report: one HTML file, made from an event record."""
