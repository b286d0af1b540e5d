import pytest

import pilotage
from batch_contract import BatchContract, lines_of
from helpers import PATIENCE


class TestGridEngine(BatchContract):
    site = {"dispatcher": "sge", "queue": "all.q", "account": "a$b"}  # noqa: RUF012
    job_variable = "JOB_ID"
    why_queued = "only offers"
    why_refused = "unknown queue"
    odd_name = 'it\'s a "b" `id` 100%j; (x) *!'

    def queue(self):
        return lines_of("qstat")[2:]

    def test_too_few_hosts_are_reported(self):
        with self.session() as session:
            pilot = session.submit_pilot("hpc", nodes=2, cores=2)
            with pytest.raises(pilotage.PilotFailedError, match=r"2 nodes.*given localhost"):
                pilot.wait(PATIENCE)
