"""The variables with which an MPI launcher tells a process who it is."""

import re
from collections.abc import Mapping

#: Set by launchers that also offer the means to join a world.
RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK", "PMI_ID", "PALS_RANKID")

_OF_THE_LAUNCH = re.compile(
    r"(PMI|HYDI|PALS|SLURM_PMIX?|PMIX(?!_MCA|_INSTALL)|OMPI(?!_MCA|_ALLOW)|PRTE(?!_MCA))_\w+"
    r"|OMPI_MCA_(ess|orte|pmix|initial_wdir|num_procs|cpu_type|mpi_oversubscribe|shmem_RUN)\w*"
    r"|MPI_LOCAL(NRANKS|RANKID)|MPIR_CVAR_CH3_INTERFACE_HOSTNAME"
)


def launched_rank(environment: Mapping[str, str]) -> int | None:
    """The rank that a launcher gave this process, if one started it."""
    values = (environment.get(name, "") for name in RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), None)


def without_launcher_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """For a rank's child, which would otherwise take itself for that rank if it started MPI."""
    if launched_rank(environment) is None:
        return dict(environment)
    return {name: text for name, text in environment.items() if not _OF_THE_LAUNCH.fullmatch(name)}
