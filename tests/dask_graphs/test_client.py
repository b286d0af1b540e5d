import dask.array as da

import pilotage
from helpers import where


def test_a_plain_graph_runs_on_the_pilots():
    with pilotage.Session() as session:
        pilot = session.submit_pilot(cores=2)
        client = session.dask_client()
        assert da.arange(100, chunks=10).sum().compute() == 4950
        assert client.submit(where).result() == pilot.id
