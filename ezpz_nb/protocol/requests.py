"""What the kernel asks of a rank. Each request declares its reply, and mypy holds both sides to that."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, Optional, TypedDict, TypeVar

from ezpz_nb.protocol.errors import EzpzError
from ezpz_nb.protocol.events import Reply, encode
from ezpz_nb.protocol.inspection import Brief, Details, ShardView, VariableView
from ezpz_nb.protocol.metrics import RunFile
from ezpz_nb.protocol.replies import (
    Completions,
    CutOffCell,
    Download,
    Endpoint,
    HelloReply,
    HoldPoint,
    IntoPlan,
    LeftOut,
    Listening,
    PointOffers,
    Progress,
    Readiness,
    Restored,
    SaveContents,
    TopReply,
    TrainingSurvey,
    Whereabouts,
    Written,
)

# For a rank, this environment variable has the `copy`, the `file` and the `arguments` of a submitted script.
SUBMITTED_SCRIPT = "EZPZ_NB_SUBMITTED_SCRIPT"

Value = TypeVar("Value")
Kind = TypeVar("Kind")
Handler = Callable[[dict[str, Any]], Any]


class Message(TypedDict):
    id: str  # empty if nobody waits for the reply
    operation: str
    arguments: dict[str, Any]


class Request(Generic[Value]):
    operation: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.operation = re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower()

    def message(self, identity: str = "") -> Message:
        return {"id": identity, "operation": self.operation, "arguments": vars(self)}

    @classmethod
    def handled_by(cls: type[Kind], handler: Callable[[Kind], Value]) -> tuple[str, Handler]:
        """Return an entry for a rank's table of handlers."""
        return vars(cls)["operation"], lambda arguments: handler(cls(**arguments))


def answer(rank: int, handlers: Mapping[str, Handler], message: Message) -> bytes | None:
    """Carry out a request, and return the encoded reply if one is awaited. An error is always told."""
    operation, identity = message["operation"], message["id"]
    try:
        if operation not in handlers:
            raise EzpzError(f"this rank does not know the request {operation!r}. Run %ezpz_cluster restart.")
        value = handlers[operation](message["arguments"])
        return encode(rank, [Reply(identity, value)]) if identity else None
    except BaseException as error:  # user code runs in some handlers, and must not end the rank
        known = isinstance(error, EzpzError)
        text = (str(error) if known else "".join(traceback.format_exception_only(type(error), error))).strip()
        return encode(rank, [Reply(identity, error=text if identity else f"{operation} failed: {text}")])


# The cluster


class Hello(Request[HelloReply]):
    """Its name and the reply's `version` never change, so that any two releases can tell each other apart."""


class SendVitals(Request[None]):
    """The rank sends a `Vitals` event ahead of its reply."""


class Stack(Request[list[str]]):
    """The lines at which the user's code stands."""


class Exit(Request[None]):
    """The rank's death is its answer."""


class Terminate(Request[None]):
    """The last save is over, so a SIGTERM that was put off may end the rank."""


# Cells


@dataclass
class BeginMetrics(Request[None]):
    """For rank 0, which gathers the metrics of a cell even if it does not run it."""

    cell: int
    ranks: str
    runs_prefix: str  # if not empty, the cell logs to the runs of the earlier one that it goes on with


@dataclass
class Run(BeginMetrics):
    source: str
    number: int  # in the notebook's prompt
    cwd: str
    path: list[str]
    profile: str | None
    traces: str
    awaits_repair: bool = False  # an earlier fault does, because a rank is stuck
    environment: dict[str, Any] = field(default_factory=dict)
    autoreload: dict[str, Any] | None = None
    is_kept: bool = False  # another kernel may follow the cell to its end
    timeout: float | None = None  # for that one
    find_nan: bool = False
    run: str = ""  # names this run of the cell
    goes_on: bool = False  # from where that run was cut off


@dataclass
class Shown(Request[None]):
    """So many of the rank's output events have been shown. None stands for all, and the cell's end."""

    cell: int
    count: int | None


@dataclass
class Resume(Request[None]):
    """Send again what no kernel has shown of the latest cell: output, a prompt, its end."""


@dataclass
class TellWidget(Request[None]):
    """From the page to a widget on rank 0, in Jupyter's widget protocol."""

    model: str
    data: dict[str, Any]
    buffers: list[str]


@dataclass
class NoteCell(Request[None]):
    """For the ranks that do not run a cell: the names that it binds may differ between ranks from now on."""

    cell: int
    source: str


@dataclass
class Interrupt(Request[None]):
    cell: int
    force: bool = False  # even in an update


@dataclass
class Answer(Request[None]):
    """The user's input for the prompt `key`."""

    key: str
    text: str | None


@dataclass
class CollectMetrics(Request[list[RunFile]]):
    """The reply tells how it now stands with the runs that could not be written at first."""

    receipts: list[tuple[int, int]]  # rank and receipt
    timeout: float


class RepeatEnd(Request[None]):
    """An idle rank sends its latest `Finished` again, for a kernel that has just attached."""


@dataclass
class Complete(Request[Completions]):
    code: str
    cursor: int


@dataclass
class Inspect(Request[dict[str, str]]):
    code: str
    cursor: int
    detail: int


@dataclass
class HasVariable(Request[bool]):
    name: str


# Recovery, in the order of its steps


@dataclass
class Abandon(Request[None]):
    """These ranks have failed, so no update that needs their vote is taken."""

    cell: int
    ranks: list[int]


@dataclass
class Waive(Request[None]):
    """Ranks wait for votes that the cell's code will never give: update without."""

    cell: int


class Probe(Request[Whereabouts]):
    """Where the rank is, and which operations it has begun."""


@dataclass
class CloseGroups(Request[None]):
    names: list[str] | None  # None for all


@dataclass
class OpenGate(Request[None]):
    generation: int


@dataclass
class RebuildGroups(Request[None]):
    names: list[str] | None
    group_count: int


@dataclass
class Survey(Request[TrainingSurvey]):
    compare: list[str]  # the keys of the parts whose values are read


@dataclass
class ResetModels(Request[list[str]]):
    """Forget the half-done iteration. The reply is what the user should know."""

    keys: list[str]  # of DDP models
    all_others: bool
    stale: list[str]  # the parts whose gradients must not enter an update


@dataclass
class NoteFault(Request[None]):
    """Makes the backends drop a half-done accumulation, and their loaders begin a new pass."""

    agreed: list[str]  # the loaders that stand at the same place on all ranks, and so stay there


@dataclass
class Resync(Request[None]):
    """Copy the part `key` from the rank `source`."""

    key: str
    group: str
    source: int
    targets: list[int]
    secret: str


class Acknowledge(Request[None]):
    """The kernel has finished with the latest fault, so one that attaches later need not see to it."""


@dataclass
class Reopen(Request[None]):
    """Make a default group again, after a cell has destroyed it."""

    generation: int


# Going on with a cell that was cut off


@dataclass
class ListPoints(Request[PointOffers]):
    """This has to come before the repair, which changes what the points are made of."""

    cell: int
    aside: bool


@dataclass
class ChoosePoint(Request[Optional[int]]):
    """Keep one of the points that were offered, or the reason why none serves. With neither, keep nothing.

    The reply is the number of an earlier cell that can go on too.
    """

    cell: int
    index: int | None
    problem: str
    has_trained: bool  # on any rank
    aside: bool


class ListCutOff(Request[tuple[list[CutOffCell], bool]]):
    """The reply has the latest last, and then whether any optimizer has stepped on this rank."""


@dataclass
class PrepareToResume(Request[Readiness]):
    run: str


@dataclass
class RewindMetrics(Request[None]):
    """Take out of each run the rows that will be logged again."""

    run: str
    rows: dict[str, dict[str, Any]]  # by rank. Only rank 0 is given the other ranks'.


# Push and pull


@dataclass
class HoldAtTop(Request[TopReply]):
    """Wait at the first top of this grade or a better one, once the progress has reached the targets."""

    grade: int | None  # None only asks
    targets: dict[str, int]
    hold: int  # as in `Hold`


@dataclass
class Hold(Request[HoldPoint]):
    """Wait at the first of these pause points, or at the next if it has passed. With none, run on."""

    targets: dict[str, int]
    hold: int  # the same in all requests of one hold, and greater in a later one


class Release(Request[None]):
    """Ends a `Hold`."""


class ListNames(Request[list[str]]):
    """The rank's variables, which a pushed function need not bring."""


@dataclass
class Wanted:
    names: list[str]
    present: list[str]  # the kernel's variables, which a pulled function need not bring
    assigns: bool  # the values get these names in the kernel
    is_expression: bool  # the one name is that of an `Evaluate`


@dataclass
class Offer(Wanted, Request[Optional[Download]]):
    """The reply is None if the variables are sharded, and `shards` does not say what to do about it."""

    local: bool
    shards: Literal["refuse", "gather", "leave out"]


@dataclass
class ListShards(Wanted, Request[list[ShardView]]):
    pass


@dataclass
class OfferShards(Wanted, Request[Download]):
    """Offer the rank's own parts of these entries of `ListShards`."""

    local: bool
    entries: list[int]


@dataclass
class HelpGather(Wanted, Request[None]):
    pass


@dataclass
class Expect(Request[Listening]):
    """Make room for a push. Only the kernel dials its hop, since ranks may be unable to reach its host."""

    sizes: list[Any]
    ranks_on_host: int  # the ranks of one host, which share its memory
    local: bool
    is_first: bool  # it takes the bytes from the kernel
    has_children: bool


@dataclass
class Stage(Request[None]):
    """Take the bytes from the rank `sender` or the kernel, pass them on to `children`, and unpack them."""

    sender: int | None
    source: Endpoint | None
    children: list[int]


class CancelPush(Request[None]):
    """End a `Stage` that waits for other ranks."""


class Commit(Request[list[str]]):
    """Put the staged variables into the namespace. The reply has the lines that the user should read."""


class Discard(Request[None]):
    """Drop what was offered or staged."""


# Looking. These run on a thread of their own, whatever the rank is doing.


@dataclass
class Look:
    job: str
    still: bool  # the rank's own code stands still, so its tensors can be read


@dataclass
class ListVariables(Look, Request[dict[str, VariableView]]):
    """With `paths`, the reply has what those lead to, by index, each with the digests of all its parts.

    A path is the name of a variable that this job has listed, and then the names of parts.
    """

    patterns: list[str]
    paths: list[list[str]] | None = None


@dataclass
class Describe(Look, Request[tuple[Brief, str]]):
    """The reply ends with a digest of the details, so that the kernel need ask only one replica for them."""

    expression: str


@dataclass
class SendDetails(Request[Details]):
    job: str


@dataclass
class Evaluate(Look, Request[bool]):
    """Keep the result for a pull of `name`. The reply is False if it takes a collective, and may not."""

    expression: str
    name: str
    may_communicate: bool


@dataclass
class EndLook(Request[None]):
    """End any work on it, and drop its result."""

    job: str


# Snapshots. A request with `aside` set is for a rank whose main thread is stuck.


@dataclass
class PrepareSave(Request[SaveContents]):
    job: str
    aside: bool
    after_fault: bool  # models are in mid-iteration, and gradients incomplete
    absent: list[int]  # the ranks that cannot answer
    running: str  # the run of the cell that is held, if any is
    may_copy: bool  # the write may go on behind the cell


# A blob's file and offset, the rank that writes it unless it is there already, and how many ranks hold it.
BlobPlace = tuple[str, int, Optional[int], int]


@dataclass
class PlaceBlobs(Request[None]):
    aside: bool
    places: dict[str, BlobPlace]
    copy: bool  # to host memory, so that the cell can go on


@dataclass
class WriteSave(Request[Written]):
    job: str
    folder: str
    aside: bool


@dataclass
class OpenSnapshot(Request[list[Any]]):
    """The reply lists the process groups that the rank lacks: key, members and backend."""

    job: str
    path: str
    earlier: str | None


@dataclass
class LoadSnapshot(Request[Restored]):
    groups: list[Any]  # to make first, on all ranks
    only: list[str]  # if any: just these variables, and what is tied to them


@dataclass
class PlanInto(Request[IntoPlan]):
    """Check that the rank's objects can take a snapshot's named state. Nothing is changed."""

    job: str
    path: str
    only: list[str]


class ReadInto(Request[None]):
    """Read the rank's parts into memory. `CommitSnapshot` then writes them into its objects."""


@dataclass
class LeaveOut(Request[LeftOut]):
    """Drop loaded variables that some rank cannot have back."""

    names: list[str]


@dataclass
class CommitSnapshot(Request[None]):
    """Put the loaded variables into the namespace."""

    keeps_parallel_sizes: bool  # the ranks' own, in place of the snapshot's


@dataclass
class EndSnapshot(Request[None]):
    """Drop what a save or restore holds, and end any work on it."""

    job: str


class SendProgress(Request[Progress]):
    pass
