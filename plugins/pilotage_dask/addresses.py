"""Where Dask's servers listen."""

from pilotage.sites.addresses import LOOPBACK, hosts_for

__all__ = ["LOOPBACK", "hosts_for"]
