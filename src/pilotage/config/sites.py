"""Where pilots can be sent."""

from typing import Any

import msgspec

from pilotage.config import checks
from pilotage.errors import ConfigError


class Site(msgspec.Struct, frozen=True):
    """A ``[sites.NAME]`` table."""

    name: str
    dispatcher: str
    setup: tuple[str, ...] = ()
    python: str | None = None
    interface: str | None = None
    mpi_launcher: tuple[str, ...] = ()


def _launcher(value: object) -> tuple[str, ...]:
    import shlex

    if isinstance(value, str):
        try:
            return tuple(shlex.split(checks.text(value)))
        except ValueError as error:
            raise ConfigError(f"{value!r} cannot be split into words: {error}.") from None
    return checks.list_of(checks.text)(value)


_KEYS: dict[str, checks.Check[Any]] = {
    "dispatcher": checks.one_of("local"),
    "setup": checks.list_of(checks.text),
    "python": checks.text_or_path,
    "interface": checks.text,
    "mpi_launcher": _launcher,
}

BUILT_IN_SITES = {"local": Site("local", "local")}


def parse_sites(value: object) -> dict[str, Site]:
    sites = dict(BUILT_IN_SITES)
    for name, entry in checks.table(value).items():
        given = checks.without_defaults(
            checks.within(name, lambda table: checks.keywords(table, _KEYS, "key"), entry)
        )
        if name in BUILT_IN_SITES:
            given.setdefault("dispatcher", BUILT_IN_SITES[name].dispatcher)
        if "dispatcher" not in given:
            raise ConfigError(f'{name}: a site needs a dispatcher, as in dispatcher = "slurm".')
        sites[name] = Site(name, **given)
    return sites
