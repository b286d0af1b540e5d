"""The script that a pilot's job runs."""

import shlex
import sys

from pilotage.config.sites import Site
from pilotage.sites.dispatcher import PilotJob


def write_script(site: Site, job: PilotJob) -> None:
    agent = [site.python or sys.executable, "-P", "-m", "pilotage.agent", str(job.ticket)]
    lines = [
        "#!/bin/sh",
        f"cd {shlex.quote(job.folder)} || exit 1",
        *site.setup,
        f"exec {shlex.join(agent)}",
    ]
    job.script.write_text("\n".join(lines) + "\n")
    job.script.chmod(0o700)
