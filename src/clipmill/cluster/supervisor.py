"""The batch shell's part in a SLURM job: pass the time warning on, and decide whether to run again."""

import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from clipmill.cluster.mailbox import VARIABLE, Mailbox
from clipmill.errors import ClipmillError, InputError
from clipmill.terminal import log

# The count must outlive a requeue and a change of nodes. The job's comment does, and `squeue -o %k` shows it.
_FAILURES = re.compile(r" ?clipmill-failures=(\d+)")
_PAUSES = (1, 2, 4, 8, 16, 32)  # a busy controller drops requests


@dataclass(frozen=True)
class SlurmJob:
    id: str

    @classmethod
    def current(cls) -> "SlurmJob":
        if "SLURM_JOB_ID" not in os.environ:
            raise InputError("`clipmill supervise` belongs inside a SLURM batch script. See `clipmill submit --help`.")
        if task := os.environ.get("SLURM_ARRAY_TASK_ID"):  # one task's plain id stands for the whole array
            return cls(f"{os.environ['SLURM_ARRAY_JOB_ID']}_{task}")
        return cls(os.environ["SLURM_JOB_ID"])

    def field(self, name: str) -> str:
        text = call_slurm("squeue", "--noheader", "--states=all", f"--jobs={self.id}", f"--Format={name}:1024").strip()
        return "" if text in ("(null)", "N/A", "None") else text

    def failures(self) -> int:
        return int(match[1]) if (match := _FAILURES.search(self.field("Comment"))) else 0

    def record(self, failures: int) -> None:
        if failures != self.failures():
            comment = f"{_FAILURES.sub('', self.field('Comment'))} clipmill-failures={failures}".strip()
            call_slurm("scontrol", "update", f"JobId={self.id}", f"Comment={comment}")

    def requeue(self, failures: int) -> None:
        self.record(failures)
        call_slurm("scontrol", "requeue", self.id)


def supervise(command: Sequence[str], max_failures: int, *, requeue_when_warned: bool) -> int:
    """Run `command`, requeue the job if it should go on, and return the batch script's exit code."""
    job = SlurmJob.current()
    earlier_failures = job.failures()
    with tempfile.TemporaryDirectory(prefix="clipmill-job-") as folder:
        mailbox = Mailbox(Path(folder))
        signal.signal(signal.SIGUSR1, lambda *_: mailbox.ask_to_stop())
        signal.signal(signal.SIGTERM, lambda *_: None)  # the ranks get their own, and need srun while they save
        process = subprocess.Popen(command, env=os.environ | {VARIABLE: folder})
        while process.poll() is None and not mailbox.is_asked_to_stop():
            time.sleep(0.2)
        if process.poll() is None and requeue_when_warned and job.field("State") == "RUNNING":
            log.info(f"Job {job.id} is nearly out of time, and is requeued.")
            job.requeue(failures=0)
            process.wait()
            return 0
        if mailbox.is_asked_to_stop():
            # Once the time limit has struck, the comment can no longer change. A save takes this back.
            with suppress(ClipmillError):
                job.record(earlier_failures + 1)
        status = process.wait()
        codes, was_interrupted = mailbox.exit_codes(), mailbox.was_interrupted()

    # torchrun exits 1 after passing a signal on, even if every rank saved.
    has_saved = was_interrupted and (status == 0 or codes == {0})
    if status == 0 and not has_saved:
        return 0
    if InputError.exit_code in (status, *codes):
        log.info(f"Job {job.id} is not requeued, because its input is wrong.")
        return InputError.exit_code
    _requeue_if_due(job, earlier_failures, max_failures, has_saved=has_saved)
    return 0 if has_saved else 1


def _requeue_if_due(job: SlurmJob, earlier_failures: int, max_failures: int, *, has_saved: bool) -> None:
    # `scontrol requeue` would bring even a cancelled job back.
    is_running = job.field("State") == "RUNNING"
    if not is_running and job.field("Reason") != "TimeLimit":
        log.info(f"Job {job.id} was cancelled or requeued from outside.")
    elif has_saved:
        log.info(f"Job {job.id} has saved a checkpoint, and is requeued.")
        job.requeue(0 if is_running else job.failures())
    elif not is_running and job.failures() == earlier_failures:
        log.info(f"Job {job.id} reached its time limit without a warning, and is not requeued. Ask for more --time.")
    elif job.field("PreemptTime"):
        log.info(f"Job {job.id} was preempted, and is requeued.")
        job.requeue(earlier_failures if is_running else job.failures())
    elif (failures := earlier_failures + 1) <= max_failures:
        log.info(f"Job {job.id} failed, and is requeued (retry {failures} of {max_failures}).")
        job.requeue(failures)
    else:
        log.info(f"Job {job.id} has failed {failures} time(s) in a row, and is not requeued.")


def call_slurm(*command: str) -> str:
    # These would make squeue filter or format its answer.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    for pause in (*_PAUSES, 0):
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)
        if answer.returncode <= 0:  # a requeue can end the very command that asked for it
            return answer.stdout
        if not re.search("timed out|Unable to contact|temporarily", answer.stderr):
            break
        time.sleep(pause)
    reason = answer.stderr.strip().partition("\n")[0]
    raise ClipmillError(f"`{' '.join(command)}` failed ({reason}). Submit the same command again to continue.")
