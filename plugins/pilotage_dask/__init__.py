"""Pilotage for Dask: the default engine, and Dask graphs on pilots."""

__all__: list[str] = []
