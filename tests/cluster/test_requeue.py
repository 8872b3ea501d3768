import signal
from pathlib import Path

from codsworth.cluster.requeue import requeue
from codsworth.config.schema import ClusterConfig


def test_requeues_end_after_so_many_in_a_row_without_progress(stand_in, monkeypatch):
    stand_in("scontrol", 'if [[ $1 == show ]]; then echo JobState=RUNNING BatchFlag=1; else echo "$@" >>asked; fi')

    def warned(job, step):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        return requeue(ClusterConfig(max_requeues=2), Path("run"), step, {signal.SIGUSR1})

    assert [warned("7", step) for step in (5, 5, 5)] == [True, True, False]
    assert [warned("7", step) for step in (6, 6, 6)] == [True, True, False]  # Progress starts the count again,
    assert warned("8", 6)  # and so does a new job.
    assert Path("asked").read_text().splitlines() == ["requeue 7"] * 4 + ["requeue 8"]
