"""What a check yields for a problem in a run."""

from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "note"]


class Finding(NamedTuple):
    """One problem, in the shape of the findings of `hwcfg check`.

    Attributes:
        id: The stable name of this kind of problem.
        severity: An error ended the job or will end it, and a warning slows or endangers it. A note
            is no finding against the job: it gives a hint, or says what hwcfg could not see.
        message: What happened, with the evidence, in whole sentences.
        remedy: What to do about it.
        time: When it happened or began, in seconds since the watch began.
        ranks, gpus: The ranks and the `Gpu.index` of the GPUs that it concerns.
        subject: Tells apart the findings that share an id, such as those for two disks. A running
            job gets one line for each id, subject and severity.
        stacks: A line for each process whose Python stack is evidence.
    """

    id: str
    severity: Severity
    message: str
    remedy: str
    time: float
    ranks: tuple[int, ...] = ()
    gpus: tuple[int, ...] = ()
    subject: str = ""
    stacks: tuple[str, ...] = ()
