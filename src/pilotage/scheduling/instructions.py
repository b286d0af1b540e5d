"""What the binder asks its shell to do."""

from msgspec import Struct

from pilotage.matching.slots import Lease
from pilotage.messages import ToAgent
from pilotage.scheduling.pilots import Node
from pilotage.scheduling.tasks import Task
from pilotage.serialization.failures import Outcome


class Send(Struct):
    node: Node
    message: ToAgent


class Resolve(Struct):
    """Give each task's future its outcome."""

    tasks: list[Task]
    outcomes: list[Outcome]
    #: The slot in which they ran, one after another, and for how long in all; if they ran.
    node: Node | None = None
    lease: Lease | None = None
    seconds: float = 0.0


class Fail(Struct):
    """Fail tasks for a reason of our own. Each gets an exception of its own."""

    tasks: list[Task]
    error: type[Exception]
    text: str


class Cancel(Struct):
    tasks: list[Task]


class Warn(Struct):
    text: str


Instruction = Send | Resolve | Fail | Cancel | Warn
