"""Where the driver listens, and the addresses that agents are told to try."""

import ipaddress
import socket

from pilotage.config.sites import Site
from pilotage.errors import ConfigError, suggest

LOOPBACK = "127.0.0.1"
#: The bridges of containers and virtual machines, which other hosts seldom reach.
_VIRTUAL = ("docker", "br-", "virbr", "veth", "cni", "podman")


def hosts_for(site: Site) -> list[str]:
    """The driver's addresses that a site's nodes may be able to reach, the likeliest first."""
    if site.interface:
        return _addresses_of(site, site.interface)
    if site.dispatcher == "local":
        return [LOOPBACK]
    interfaces = _interfaces()
    names = sorted(interfaces, key=lambda name: name.startswith(_VIRTUAL))
    addresses = (ipaddress.ip_address(host) for name in names for host in interfaces[name])
    outward = (str(each) for each in addresses if not (each.is_loopback or each.is_link_local))
    return [*dict.fromkeys(outward), LOOPBACK]


def _addresses_of(site: Site, interface: str) -> list[str]:
    interfaces = _interfaces()
    if interfaces.get(interface):
        return interfaces[interface]
    try:
        address = ipaddress.IPv4Address(interface)
    except ValueError:
        pass
    else:
        if address.is_loopback or any(interface in hosts for hosts in interfaces.values()):
            return [interface]
    known = ", ".join(f"{name} ({', '.join(hosts)})" for name, hosts in interfaces.items() if hosts)
    raise ConfigError(
        f"sites: {site.name}: interface: this machine has no interface that is up with the name or "
        f"IPv4 address {interface!r}.{suggest(interface, interfaces)} It has: {known}."
    )


def _interfaces() -> dict[str, list[str]]:
    import psutil

    down = {name for name, stats in psutil.net_if_stats().items() if not stats.isup}
    return {
        name: [each.address for each in addresses if each.family == socket.AF_INET]
        for name, addresses in psutil.net_if_addrs().items()
        if name not in down
    }
