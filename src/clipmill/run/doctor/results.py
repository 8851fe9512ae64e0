"""What `clipmill doctor` reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

CheckStatus = Literal["failed", "warning", "ok", "skipped"]


@dataclass(frozen=True)
class Check:
    """The outcome of one check, for all ranks."""

    name: str
    status: CheckStatus
    finding: str  # what was measured, or what is wrong and on which ranks
    cure: str = ""  # of a failure or a warning
    figures: dict[str, float] = field(default_factory=dict)  # each is the lowest that a rank measured


@dataclass(frozen=True)
class DoctorResult:
    """All checks, in the order in which they ran. Every rank gets the same."""

    checks: Sequence[Check]

    @property
    def is_fit(self) -> bool:
        """Whether no check failed. Warnings do not count."""
        return all(check.status != "failed" for check in self.checks)

    def describe(self) -> str:
        """A line for each check, and one more for each cure."""
        lines = []
        for check in self.checks:
            lines.append(f"{check.status:<8} {check.name:<14} {check.finding}")
            if check.cure:
                lines.append(f"{'':<23} {check.cure}")
        return "\n".join(line.replace("\n", "\n" + " " * 24) for line in lines)


@dataclass(frozen=True)
class Finding:
    """One rank's outcome of a check."""

    status: CheckStatus
    text: str
    cure: str = ""  # by default, the check's usual one
    figures: dict[str, float] = field(default_factory=dict)
