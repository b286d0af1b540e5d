"""The list of a job's input files, which ``$FILELIST`` names."""

import os
import re
import socket
from typing import NamedTuple

from pilotage.errors import SubmitError
from pilotage.sites.dispatcher import PilotJob

_XROOTD_PORT = "1094"
_ON_HOST = re.compile(
    r"(?P<scheme>x?root://)?(?P<host>[\w.-]+)(?::(?P<port>\d+))?(?(scheme)/?|:)(?P<path>/.*)"
)


class InputFile(NamedTuple):
    path: str
    #: The host whose own disk holds it, or that serves it. None for a shared file system.
    host: str | None = None
    port: str | None = None


def input_files(job: PilotJob) -> list[InputFile]:
    """An input is a path, ``host:/path`` or ``root://host[:port]//path``."""
    files = []
    for text in job.spec.inputs:
        if "\n" in text or "\r" in text:
            raise SubmitError(f"The input {text!r} holds a line break, which a file list cannot.")
        if "://" in text and not text.startswith(("root://", "xroot://")):
            files.append(InputFile(text))
        elif match := _ON_HOST.fullmatch(text):
            files.append(InputFile(match["path"], match["host"], match["port"]))
        else:
            files.append(InputFile(os.path.normpath(os.path.join(job.folder, text))))
    return files


def file_list_text(job: PilotJob, syntax: str) -> str:
    return "".join(f"{_line(file, syntax)}\n" for file in input_files(job))


def _line(file: InputFile, syntax: str) -> str:
    if syntax == "xrootd" and file.path.startswith("/"):
        # The number is the count of events, of which 0 says that it is unknown.
        server = f"{file.host or socket.gethostname()}:{file.port or _XROOTD_PORT}"
        return f"root://{server}/{file.path} 0"
    if syntax == "rootd" and file.host:
        return f"root://{file.host}{f':{file.port}' if file.port else ''}/{file.path}"
    return file.path
