"""``pilotage run``."""

import os
import pkgutil
import runpy
import sys
from types import TracebackType

import click


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--config", metavar="FILE", help="The configuration, instead of the usual one.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def command(config: str | None, script: str, arguments: tuple[str, ...]) -> None:
    """Run an unchanged Dask script on pilots.

    Its collections, and a Client() with no address, use the pilots. All that follows SCRIPT is
    passed to it, and its exit status is returned.
    """
    sys.argv[:] = script, *arguments
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    with pkgutil.resolve_name("pilotage_dask.takeover:take_over")(config):
        try:
            runpy.run_path(script, run_name="__main__")
        except (Exception, KeyboardInterrupt) as error:
            frames = _from_the_script(error.__traceback__)
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _from_the_script(frames: TracebackType | None) -> TracebackType | None:
    """The traceback that ``python script.py`` would have shown."""
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        frames = frames.tb_next
    return frames
