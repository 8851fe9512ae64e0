from clipmill.cluster import supervisor
from clipmill.config.arguments import Names, public_function
from clipmill.options.values import Count


@public_function()
def supervise(words: Names, *, max_failures: Count = 3, requeue_when_warned: bool = False) -> int:
    """In a SLURM batch script, run a command and requeue the job if it should continue. Returns the exit code.

    It takes over this process's handlers of SIGUSR1 and SIGTERM, so the script should exit afterwards.

    Args:
        words: The command to run, such as `["srun", "python", "job.py"]`.
        max_failures: Requeue the job after up to this many failures in a row.
        requeue_when_warned: Requeue as soon as SLURM warns of the time limit, for a command with no checkpoint to save.
    """
    return supervisor.supervise(words, max_failures, requeue_when_warned=requeue_when_warned)
