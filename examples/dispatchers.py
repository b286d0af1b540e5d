"""The STAR scheduler's dispatchers, on Pilotage: LSF, Condor-G to LSF, HTCondor and a composite.

It shows the job that each would submit, and then gives the job to the composite. A site that
refuses is passed over, so on a machine with no batch system the pilot runs locally.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pilotage

CONFIG = """
[sites.lsf]
dispatcher = "lsf"
shell = "csh"
file_servers = { "data01" = "sd1", "data02" = "sd2" }

[sites.grid]
dispatcher = "condor-g"
grid_resource = "batch lsf"
file_servers = { "data01" = "sd1", "data02" = "sd2" }

[sites.pool]
dispatcher = "condor"

[sites.anywhere]
dispatcher = "composite"
sites = ["lsf", "grid", "pool", "local"]
chooser = "first"

[[pilots]]
site = "anywhere"
cores = 2
walltime = "10m"
inputs = ["data01/a.events", "data01/b.events", "data02/c.events"]
"""
EVENTS = {"data01/a.events": 3, "data01/b.events": 4, "data02/c.events": 5}


def count_events():
    with open(os.environ["FILELIST"]) as file_list:
        return sum(len(Path(line.rstrip("\n")).read_text().split()) for line in file_list)


# In the current folder, which a cluster's nodes are likely to share. Two folders play file servers.
with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder:
    for name, count in EVENTS.items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text("event\n" * count)
    config = Path(folder, "pilotage.toml")
    config.write_text(re.sub(r'"(data[^"]*)"', lambda m: json.dumps(f"{folder}/{m[1]}"), CONFIG))

    # A command, a script and a file list for each site. Nothing is submitted.
    pilotage_script = [Path(sys.executable).with_name("pilotage"), "script", "--config", config]
    jobs = subprocess.check_output(pilotage_script, text=True)
    print(jobs)
    # Two inputs are on one server and one on the other, whichever way the job goes to LSF.
    assert jobs.count("rusage[sd1=2:sd2=1]") == 2

    with pilotage.Session(config) as session:
        events = session.executor().submit(count_events).result()
        print(f"{session.pilots[0].site} took the job, and counted {events} events")
        assert events == sum(EVENTS.values())
