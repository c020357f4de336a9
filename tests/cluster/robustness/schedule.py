"""Draws a trial's faults from a seed. The seed fixes what happens and when, but not how the clients' requests fall."""

import enum
import random
from dataclasses import dataclass


class Fault(enum.Enum):
    """What happens to one apiserver."""

    STOP = "stop"
    KILL = "kill"
    FREEZE = "freeze"
    CUT = "cut"
    DELAY = "delay"
    # It is killed, and runs for a while without its token file.
    FORGET_TOKENS = "forget tokens"
    # It is killed, and runs for a while without trusting any front proxy.
    DISTRUST_PROXY = "distrust the proxy"


class Action(enum.Enum):
    """What the operator does to apilb meanwhile."""

    # To a file that lacks one backend, and back when the fault is over.
    RELOAD = "reload"
    HANDOVER = "handover"


@dataclass(frozen=True)
class Step:
    fault: Fault
    # An index into the cluster's apiservers.
    victim: int
    # Seconds of calm before the fault, and seconds that it lasts.
    calm: float
    lasts: float
    action: Action | None
    # How far into the fault the action comes, from 0 to 1, and the backend that a reload takes out.
    action_at: float
    left_out: int

    def __str__(self) -> str:
        action = f", with a {self.action.value} after {self.action_at * self.lasts:.1f} s" if self.action else ""
        left_out = f" that takes out apiserver{self.left_out + 1}" if self.action is Action.RELOAD else ""
        fault = f"{self.fault.value} on apiserver{self.victim + 1} for {self.lasts:.1f} s"
        return f"after {self.calm:.1f} s, {fault}{action}{left_out}"


def draw(seed: int, steps: int = len(Fault)) -> list[Step]:
    """Each fault comes at most once, and so does each action."""
    dice = random.Random(seed)
    actions = dice.sample([*Action, *[None] * steps][:steps], steps)
    return [
        Step(
            fault,
            victim=dice.randrange(3),
            calm=dice.choice([0.0, 0.5, 2.0, 11.0]),
            # Some are over before apilb can notice them, and some outlast each of its timeouts for a lost backend.
            lasts=dice.choice([0.5, 2.0, 4.0, 7.0]) + dice.random(),
            action=action,
            action_at=dice.random(),
            left_out=dice.randrange(3),
        )
        for fault, action in zip(dice.sample(list(Fault), steps), actions)
    ]
