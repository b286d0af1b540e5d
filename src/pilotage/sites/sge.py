"""Grid Engine."""

import math
import os
import pwd
import re
from collections.abc import Mapping, Sequence
from xml.etree import ElementTree

from pilotage.sites.batch import BatchDispatcher, Phase, Status, describe_code, megabytes
from pilotage.sites.commands import Command, Reply
from pilotage.sites.dispatcher import PilotJob


class GridEngineDispatcher(BatchDispatcher):
    system = "Grid Engine"
    history_lag = 5.0  # Its accounting file is written every so often.

    def submit_command(self, job: PilotJob) -> Command:
        spec, cores = job.spec, job.spec.cores or 1
        log = self.refuse("the run's directory", job.log, ":,$")
        shell = self.site.script_command(job.script)[0]
        # An empty -C, or any line of the script that begins with #$ would be read as options.
        argv = ["qsub", "-terse", "-N", job.name, "-S", shell, "-C", "", "-V", "-r", "n"]
        argv += "-wd", str(job.log.parent), "-j", "y", "-o", log
        argv += self.queue_and_account(job, "-q", "-A", forbidden=" \"'\\")
        limits = []
        if spec.walltime:
            limits.append(f"h_rt={math.ceil(spec.walltime)}")
        if spec.memory:
            limits.append(f"mem_free={megabytes(spec.memory / cores)}M")  # For each slot.
        if spec.gpus:
            limits.append(f"gpu={spec.gpus}")
        if limits:
            argv += "-l", ",".join(limits)
        extra = list(self.site.submit_args)
        if "-pe" not in extra and spec.nodes * cores > 1:
            extra += "-pe", "smp" if spec.nodes == 1 else "mpi"
        if "-pe" in extra:  # The site names the environment, and the pilot gives the slots.
            slots = extra.index("-pe") + 2
            if slots >= len(extra) or not extra[slots][0].isdecimal():
                extra.insert(slots, str(spec.nodes * cores))
        return Command([*argv, *extra, str(job.script)])

    def parse_job_id(self, text: str) -> str | None:
        found: list[str] = re.findall(r"^(\d+)\s*$", text, re.MULTILINE)
        return found[-1] if found else None

    def status_command(self, job_ids: Sequence[str]) -> Command:
        # Not $USER, which su leaves as it was: another user's listing would lack our jobs.
        return Command(["qstat", "-xml", "-u", pwd.getpwuid(os.getuid()).pw_name])

    def parse_status(self, reply: Reply) -> Mapping[str, Status] | None:
        try:
            listing = ElementTree.fromstring(reply.out)
        except ElementTree.ParseError:
            return None
        if reply.code or listing.tag != "job_info":
            return None
        return {
            job.findtext("JB_job_number", ""): _status(job.findtext("state", ""))
            for job in listing.iter("job_list")
        }

    def cancel_command(self, job_ids: Sequence[str]) -> Command:
        return Command(["qdel", *job_ids])

    def detail_command(self, job_id: str, status: Status | None) -> Command | None:
        if status is None:
            return Command(["qacct", "-j", job_id])
        if status.phase is Phase.WAITING:
            return Command(["qalter", "-w", "p", job_id])  # Only says whether it could run now.
        return Command(["qstat", "-j", job_id])

    def parse_detail(self, text: str, status: Status | None) -> str | None:
        if status is None:
            # Ids are used again in time, and the newest record comes last.
            record = dict(re.findall(r"^(exit_status|failed) +(.*?) *$", text, re.MULTILINE))
            remark = "" if record["failed"] == "0" else f" (failed {record['failed']})"
            return describe_code(int(record["exit_status"].split()[0])) + remark
        reasons = re.findall(r"(cannot run .*|(?<=^error reason).*)", text, re.MULTILINE)
        return f"{status.detail} ({' '.join(reasons[-1].split())})" if reasons else None


def _status(state: str) -> Status:
    if "E" in state:
        return Status(Phase.DOOMED, f"could not start, and is in state {state}")
    return Status(Phase.WAITING, f"state {state}") if "q" in state else Status(Phase.RUNNING)
