"""What each thread runs: it takes tasks from the job until none is left."""

from ..records import Job
from .memory import call, claim, work_at

_NEXT_TASK, _NEXT_SLOT = Job.next_task.offset, Job.next_slot.offset


def drive(job: Job) -> None:
    """A task is a whole block of problems or, if the threads share one, a part of one sweep."""
    if job.shared:
        # Each part has its own sums, so the answer does not depend on which thread takes it.
        length = -((job.start - job.stop) // (job.parts * job.grain)) * job.grain
        part = claim(job, _NEXT_TASK)
        while part < job.parts:
            own, start = work_at(job.works + part * job.work_bytes), job.start + part * length
            call(job.sweep, job, work_at(job.works), own, start, min(start + length, job.stop))
            part = claim(job, _NEXT_TASK)
        return
    slot = claim(job, _NEXT_SLOT)
    work = work_at(job.works + slot * job.work_bytes)
    while slot < job.slots:
        block = job.start + claim(job, _NEXT_TASK)
        if block >= job.stop:
            break
        going = call(job.begin, job, work, work, block, 0) + 1
        while going:
            call(job.sweep, job, work, work, 0, job.padded_groups)
            going = call(job.advance, job, work, work, 0, 0)
