"""What a batch system says, in the environment, of the job that this process runs in."""

import re
import socket
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from pilotage.errors import ConfigError

#: When a pilot's script began, in seconds since 1970. The script sets it.
JOB_START = "_PILOTAGE_JOB_START"

Environment = Mapping[str, str]


class Allocation(msgspec.Struct, frozen=True):
    #: ``slurm``, ``lsf``, ``pbs``, ``sge`` or ``condor``.
    system: str
    job_id: str
    #: The job's nodes in order, each with its cores there, if the batch system says.
    nodes: dict[str, int | None]
    #: The batch system's name for the node that this process is on.
    node: str
    #: Bytes on this node, if the batch system says.
    memory: int | None = None


def find_allocation(env: Environment, system: str | None = None) -> Allocation | None:
    """The job, at that batch system or else at any, or ``None`` outside one."""
    for name, (marker, read) in _READERS.items():
        if system in (None, name) and env.get(marker):
            try:
                return read(env)
            except (OSError, ValueError) as error:
                raise ConfigError(
                    f"The variables of this {name} job cannot be read: {error}"
                ) from None
    return None


def expand_hosts(hosts: str) -> list[str]:
    """Slurm's short form, in which ``n[08-10],gpu`` is four names."""
    names = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts):
        forms = [""]
        for text, ranges in re.findall(r"([^\[]+)|\[([^\]]*)\]", pattern):
            endings = [text] if text else [n for r in ranges.split(",") for n in _numbers(r)]
            forms = [form + ending for form in forms for ending in endings]
        names += forms
    return names


def _numbers(span: str) -> list[str]:
    first, _, last = span.partition("-")
    return [f"{number:0{len(first)}d}" for number in range(int(first), int(last or first) + 1)]


def _slurm(env: Environment) -> Allocation:
    nodes: dict[str, int | None] = dict.fromkeys(expand_hosts(env.get("SLURM_JOB_NODELIST", "")))
    counts = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cores = [int(count) for count, repeats in counts for _ in range(int(repeats or 1))]
    nodes.update(zip(list(nodes), cores, strict=False))
    node = env.get("SLURMD_NODENAME") or _this_host(nodes)
    if not nodes or node in nodes:
        nodes[node] = nodes.get(node) or _number(env.get("SLURM_CPUS_ON_NODE"))
    megabytes = _number(env.get("SLURM_MEM_PER_NODE")) or (
        (_number(env.get("SLURM_MEM_PER_CPU")) or 0) * (nodes.get(node) or 0)
    )
    return Allocation("slurm", env["SLURM_JOB_ID"], nodes, node, megabytes << 20 or None)


def _lsf(env: Environment) -> Allocation:
    words = env.get("LSB_MCPU_HOSTS", "").split()
    slots: Counter[str] = Counter()
    for host, count in zip(words[::2], words[1::2], strict=True):
        slots[host] += int(count)
    return _of_slots("lsf", env["LSB_JOBID"], slots, _number(env.get("LSB_DJOB_NUMPROC")))


def _pbs(env: Environment) -> Allocation:
    slots = Counter(_read(env, "PBS_NODEFILE").split())
    # The file has a line for each MPI rank, which by default is one for a chunk of any size.
    chunk = _number(env.get("NCPUS")) or 1
    slots = Counter({host: max(count, chunk) for host, count in slots.items()})
    return _of_slots("pbs", env["PBS_JOBID"], slots, _number(env.get("NCPUS")))


def _sge(env: Environment) -> Allocation:
    slots: Counter[str] = Counter()
    for host, count, *_ in filter(None, map(str.split, _read(env, "PE_HOSTFILE").splitlines())):
        slots[host] += int(count)
    return _of_slots("sge", env.get("JOB_ID", ""), slots, _number(env.get("NSLOTS")))


def _condor(env: Environment) -> Allocation:
    def number(variable: str, name: str) -> int | None:
        match = re.search(rf"^{name} = (\d+)$", _read(env, variable), re.MULTILINE)
        return int(match[1]) if match else None

    node = socket.gethostname()
    cores, megabytes = (number("_CONDOR_MACHINE_AD", name) for name in ("Cpus", "Memory"))
    job_id = ".".join(str(number("_CONDOR_JOB_AD", name)) for name in ("ClusterId", "ProcId"))
    return Allocation("condor", job_id, {node: cores}, node, megabytes and megabytes << 20)


def _of_slots(system: str, job_id: str, slots: Mapping[str, int], total: int | None) -> Allocation:
    node = _this_host(slots)
    return Allocation(system, job_id, dict(slots) or {node: total}, node)


def _this_host(nodes: Mapping[str, object]) -> str:
    """The entry that stands for this host. A job's script runs on the first."""
    host = socket.gethostname()
    same = (node for node in nodes if node.split(".")[0] == host.split(".")[0])
    return next(same, next(iter(nodes), host))


def _read(env: Environment, variable: str) -> str:
    """The file that a variable names. Some are on the job's first node only."""
    path = Path(env.get(variable, ""))
    return path.read_text(errors="replace") if path.is_file() else ""


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() else None


#: Each system with a variable that only its jobs have. HTCondor often runs inside the others' jobs.
_READERS: dict[str, tuple[str, Callable[[Environment], Allocation]]] = {
    "condor": ("_CONDOR_MACHINE_AD", _condor),
    "slurm": ("SLURM_JOB_ID", _slurm),
    "lsf": ("LSB_JOBID", _lsf),
    "pbs": ("PBS_JOBID", _pbs),
    "sge": ("NSLOTS", _sge),
}
