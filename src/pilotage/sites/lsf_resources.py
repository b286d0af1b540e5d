"""What a job asks of LSF, whether it goes there directly or through Condor-G.

A site can give each file server a static LSF resource. A job claims 1 of it for each input on that
server, so LSF starts no more readers at once than the server can bear.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePosixPath

from pilotage.config.sites import Site
from pilotage.sites.batch import megabytes
from pilotage.sites.dispatcher import PilotJob
from pilotage.sites.file_list import input_files

_SECTION = re.compile(r"(\w+)\[([^\]]*)\]")


def file_server_claims(site: Site, job: PilotJob) -> Counter[str]:
    servers = {PurePosixPath(folder): resource for folder, resource in site.file_servers}
    claims: Counter[str] = Counter()
    for file in input_files(job):
        path = PurePosixPath(file.path)
        # The deepest folder decides, where one server is mounted inside another.
        folder = next((each for each in (path, *path.parents) if each in servers), None)
        if folder and not file.host:
            claims[servers[folder]] += 1
    return claims


def resource_sections(site: Site, job: PilotJob, given: Sequence[str] = ()) -> list[str]:
    """The parts of ``-R``, merged with those ``given``, since LSF refuses a repeated section."""
    spec = job.spec
    usage = [f"{name}={count}" for name, count in file_server_claims(site, job).items()]
    if spec.memory:
        usage.insert(0, f"mem={megabytes(spec.memory)}MB/host")
    span = "hosts=1" if spec.nodes == 1 else f"ptile={spec.cores or 1}"
    selects, others = [], []
    for text in given:
        if bare := _SECTION.sub("", text).strip():
            selects.append(bare)
        for name, body in _SECTION.findall(text):
            if name == "rusage":
                usage.append(body)
            elif name == "span":
                span = body
            elif name == "select":
                selects.append(body)
            else:
                others.append(f"{name}[{body}]")
    select = " && ".join(f"({each})" if len(selects) > 1 else each for each in selects)
    sections = {"select": select, "span": span, "rusage": ":".join(usage)}
    return [f"{name}[{body}]" for name, body in sections.items() if body] + others


def slot_options(job: PilotJob) -> list[str]:
    spec = job.spec
    options = ["-n", str(spec.nodes * (spec.cores or 1))]
    if spec.gpus:
        options += "-gpu", f"num={spec.gpus}:j_exclusive=yes"
    return options
