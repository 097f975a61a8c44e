"""A finding, and what all symptoms share."""

from typing import NamedTuple

FEWEST_STEPS = 20
CALM_DOWN = "Lower the learning rate or warm it up for longer"


class Finding(NamedTuple):
    """What was seen, and what to try. A warning that names its own remedy has no separate one."""

    text: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.text} {self.remedy}".rstrip()
