"""Each kind of site's dispatcher, imported only when it is used."""

import pkgutil

from pilotage.config.sites import Site
from pilotage.sites.dispatcher import Dispatcher

_DISPATCHERS = {
    "local": "local:LocalDispatcher",
    "allocation": "allocation:AllocationDispatcher",
    "slurm": "slurm:SlurmDispatcher",
    "lsf": "lsf:LsfDispatcher",
    "condor": "condor:CondorDispatcher",
    "condor-g": "condor_g:CondorGDispatcher",
    "sge": "sge:GridEngineDispatcher",
    "pbs": "pbs:PbsDispatcher",
}


def dispatcher_for(site: Site) -> Dispatcher:
    kind = pkgutil.resolve_name(f"{__package__}.{_DISPATCHERS[site.dispatcher]}")
    dispatcher: Dispatcher = kind(site)
    return dispatcher
