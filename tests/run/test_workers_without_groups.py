"""Local workers on a system that has no process groups, as Windows has none."""

import os
import time

from collector.workers.processes import ProcessWorkers


def test_a_busy_worker_is_ended(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    group = ProcessWorkers(1)
    worker = group.add_worker()
    process = group._workers[worker][0]
    assert group.wait(60)[0].death is None
    group.call(worker, lambda state: time.sleep(60))
    group.close()
    assert process.returncode not in (0, None)
