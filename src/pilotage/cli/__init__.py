"""The ``pilotage`` command."""

import importlib
import pkgutil
import sys

import click

from pilotage.errors import PilotageError

#: Each public module here has a ``command``. Only the one that is asked for is imported.
_COMMANDS = [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="pilotage")
def pilotage() -> None:
    """Run functions, commands, MPI programs and GPU work on a few batch jobs."""


def main() -> None:
    try:
        pilotage()
    except PilotageError as error:
        sys.exit(f"Error: {error}")
