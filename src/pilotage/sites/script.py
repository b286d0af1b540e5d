"""The script that a pilot's job runs, in sh or csh. It is the same for every dispatcher."""

import os
import re
import shlex
import sys

from pilotage.config.allocation import JOB_START
from pilotage.config.sites import Site
from pilotage.errors import SubmitError
from pilotage.sites.dispatcher import PilotJob
from pilotage.sites.file_list import file_list_text


def script_text(site: Site, job: PilotJob) -> str:
    agent = [site.python or sys.executable, "-P", "-m", "pilotage.agent", str(job.ticket)]
    quote = _quote_for_csh if site.shell == "csh" else shlex.quote
    if site.shell == "csh":
        opening = [
            "#!/bin/csh -f",
            f"setenv {JOB_START} `date +%s`",
            f"setenv FILELIST {quote(str(job.file_list))}",
        ]
    else:
        opening = [
            "#!/bin/sh",
            f"export {JOB_START}=$(date +%s)",
            f"export FILELIST={quote(str(job.file_list))}",
            # Some batch systems lose the code. The exec below clears the trap.
            "trap 'echo \"The script exited with code $? before the agent started.\" >&2' EXIT",
        ]
    # exec, so that the batch system's signals reach the agent itself.
    start = f"exec {' '.join(map(quote, agent))}"
    return "\n".join([*opening, f"cd {quote(job.folder)} || exit 1", *site.setup, start, ""])


def write_job_files(site: Site, job: PilotJob) -> None:
    """Write the script and the file list."""
    job.file_list.write_bytes(os.fsencode(file_list_text(job, site.file_list)))
    job.script.write_bytes(os.fsencode(script_text(site, job)))
    job.script.chmod(0o700)


def _quote_for_csh(word: str, /) -> str:
    if "\n" in word:
        raise SubmitError(f'{word!r} holds a line break, which csh cannot. Set shell = "sh".')
    if re.fullmatch(r"[\w./+-]+", word, re.ASCII):
        return word
    # Within single quotes, csh still acts on "!", and on a backslash before it.
    return "'" + re.sub(r"['!\\]", r"'\\\g<0>'", word) + "'"
