"""The variables that tell a task what it has been given."""

import re

from pilotage.config.requests import GPUS, Request
from pilotage.matching.inventory import Inventory

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)

#: Changes to the agent's own environment, in which ``None`` removes a variable.
Variables = tuple[tuple[str, str | None], ...]


def task_variables(
    inventory: Inventory, request: Request, assigned: dict[str, tuple[str, ...]]
) -> Variables:
    variables: dict[str, str | None] = {
        "PILOTAGE_PILOT_ID": inventory.pilot_id,
        "RP_PILOT_ID": inventory.pilot_id,
        **dict.fromkeys(THREAD_VARIABLES, str(request.need.cores_per_rank)),
    }
    for tag in inventory.units:
        variables[f"_CONDOR_Assigned{tag}"] = ",".join(assigned[tag]) if tag in assigned else None
        if tag.lower() == GPUS.lower():
            numbers = (re.sub(r"^CUDA(?=\d+$)", "", id) for id in assigned.get(tag, ()))
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(numbers)
    return tuple((variables | dict(request.env)).items())
