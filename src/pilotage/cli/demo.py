"""``pilotage demo``."""

import hashlib
import sysconfig
import time
import zlib
from pathlib import Path

import click

from pilotage.session import Session
from pilotage.task_context import context


def digest(path: Path) -> tuple[str, int, int]:
    data = path.read_bytes()
    return hashlib.sha256(data).hexdigest(), len(data), len(zlib.compress(data))


def digest_on_pilot(path: Path) -> tuple[str, str, int, int]:
    return context().pilot_id, *digest(path)


@click.command("demo")
def command() -> None:
    """Run real work on two local pilots, and check the results."""
    import dask.dataframe as dd
    import pandas as pd

    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(p for p in library.rglob("*.py") if "site-packages" not in p.parts)
    with Session({}) as session:
        for pilot in [session.submit_pilot(cores=1) for _ in range(2)]:
            pilot.wait()
        start = time.perf_counter()
        rows = list(session.executor().map(digest_on_pilot, files))
        seconds = time.perf_counter() - start
        session.dask_client()
        frame = pd.DataFrame(rows, columns=["pilot", "sha256", "size", "compressed"])
        totals = dd.from_pandas(frame, npartitions=4).groupby("pilot")[["size", "compressed"]].sum()
        by_pilot = totals.compute()
    expected = [digest(path) for path in files]
    if [row[1:] for row in rows] != expected or by_pilot["size"].sum() != frame["size"].sum():
        raise click.ClickException("The pilots' results differ from those computed here.")
    click.echo(by_pilot.to_string())
    click.echo(f"Hashed and compressed {len(files):,} files: {len(files) / seconds:,.0f} tasks/s")
