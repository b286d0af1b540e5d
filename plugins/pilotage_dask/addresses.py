"""Where the driver listens, and the addresses that agents are told to try."""

from pilotage.config.sites import Site

LOOPBACK = "127.0.0.1"


def hosts_for(site: Site) -> list[str]:
    """The driver's addresses that a site's nodes may be able to reach, the likeliest first."""
    return [LOOPBACK]
