"""One job, from its submission through its faults to the check of its end."""

import time
from dataclasses import dataclass

import grouphead
from tests.faults.job import differences
from tests.service.cluster import PATIENCE, until

_TIDYING_SECONDS = 30
_UPLOAD_SECONDS = 0.5


@dataclass(frozen=True)
class Recovery:
    """Seconds from a worker's kill until its group was ended, and until the next made a step."""

    ended: float
    trained: float


class Ordeal:
    def __init__(self, lab, job, workers, faults):
        self.recoveries = []
        self._lab, self._job, self._workers, self._faults = lab, job, workers, faults

    def run(self):
        """Gives what went wrong."""
        self._lay(0)
        spec = grouphead.load_job(self._job.path, [f"resources.workers={self._workers}"])
        self._id = self._lab.client.submit(spec).id
        for turn, fault in enumerate(self._faults):
            self._inflict(fault, turn)
        self._held_job()
        self._job.lay()
        status = self._lab.client.wait(self._id, timeout=PATIENCE)
        if status.state != "succeeded":
            return [f"the job ended {status.state}: {status.failure}"]
        out = self._lab.cluster.folder / self._id
        self._lab.client.download(self._id, out)
        return differences(out, self._job.unbroken(self._workers)) + self._leftovers()

    def _lay(self, turn):
        """A last trap keeps the job from ending before the last blow has fallen."""
        if turn == len(self._faults):
            self._job.lay("all-reduce", 0, turn)
        else:
            self._job.lay(self._faults[turn].moment, self._faults[turn].held % self._workers, turn)

    def _inflict(self, fault, turn):
        before = self._held_job()
        worker = before.workers[fault.victim % self._workers]
        if fault.moment == "upload":
            self._await_upload()
        elif fault.delay is not None:
            self._lay(turn + 1)
            time.sleep(fault.delay)
        struck = time.time()
        mend = self._lab.strike(fault, worker)
        if fault.delay is None:
            self._lay(turn + 1)
        mend()
        if fault.action in ("kill-worker", "freeze-worker", "kill-agent"):
            until(lambda: self._status().attempt > before.attempt)
        note = ""
        if fault.action == "kill-worker":
            self.recoveries.append(recovery := self._recovery(struck))
            note = f": ended in {recovery.ended:.1f} s, trained again in {recovery.trained:.1f} s"
        print(f"  {fault}, rank {worker.rank} on {worker.host}, attempt {before.attempt}{note}")

    def _status(self):
        status = self._lab.client.status(self._id)
        assert not status.state.has_ended, f"the job ended early: {status}"
        return status

    def _held_job(self):
        """Its status, once the cluster is whole again and a worker is in the trap."""

        def look():
            status = self._status()
            pids = [worker.pid for worker in status.workers]
            is_held = all(pids) and not self._job.caught().isdisjoint(map(self._job.name_of, pids))
            return is_held and self._lab.is_whole() and status

        return until(look)

    def _await_upload(self):
        """Until the coordinator has a part of the checkpoint. It may have had all of it already."""
        end, incoming = time.monotonic() + _UPLOAD_SECONDS, self._lab.cluster.state / "incoming"
        earlier = set(incoming.iterdir())
        while time.monotonic() < end and set(incoming.iterdir()) <= earlier:
            time.sleep(0.001)

    def _recovery(self, struck):
        def first_step_time():
            return any(workers := self._status().workers) and self._job.first_step_time(
                workers[0].pid
            )

        trained = until(first_step_time)
        events = (event for event in self._status().events if event.time > struck)
        ended = next(event.time for event in events if event.text.startswith("queued again"))
        return Recovery(ended - struck, trained - struck)

    def _leftovers(self):
        end = time.monotonic() + _TIDYING_SECONDS
        while (left := self._lab.leftovers()) and time.monotonic() < end:
            time.sleep(0.1)
        return left
