"""What ranks answer to requests. Replies travel as JSON, so they are dicts with declared keys."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

from ezpz_nb.protocol.collective_counts import Counts

VOTE = "the vote on an update"  # a `call`
LOGS, UPDATES, COLLECTIVES = "logs", "updates", "collectives"  # the points at which a cell can pause
# The grades of the top of an iteration, as a place to hold a cell. The lowest is the best.
OF_TRAINING_LOOP, BETWEEN_STEPS, ANY_TOP = range(3)
STEPS = "steps"  # with LOGS and the counts of collectives, this says how far a rank has come


class HelloReply(TypedDict):
    version: int
    host: str
    pid: int
    device: str
    torch: str
    python: str
    backend: str
    memory: Sequence[int]  # bytes on the host, and on the device
    output: str  # what the rank printed as it started
    recovers: bool
    limits: list[str]
    cell: int  # the latest that it has heard of
    ran: int  # the latest that it was asked to run
    run: str  # the name of that cell's run
    busy: bool
    failed: bool  # in that cell
    unrepaired: bool  # no kernel has finished with its latest fault
    unseen: bool  # no kernel has shown that cell's end
    timeout: float | None
    elapsed: float  # since it began


class Whereabouts(TypedDict):
    counts: Counts
    call: str  # in which the rank may be waiting for others
    where: str
    traffic: int  # bytes received
    at_rest: float | None  # the main thread's CPU time, if gloo has nothing to do
    asynchronous: bool  # its collectives are queued on a device
    unsettled: bool  # the device has not finished them
    updating: bool  # it has begun an update of training state
    refusal: str  # why its groups cannot be closed


class HoldPoint(TypedDict):
    positions: dict[str, int]  # by kind of pause point
    step: int | None  # the latest that was logged
    held: str  # the kind of point at which it has paused, if it has
    counts: Counts
    lines: list[int]  # at which the user's code stands
    communicating: bool  # it may be waiting for other ranks


class TopReply(TypedDict):
    """Where a rank is, while the kernel tries to hold all ranks at the top of an iteration."""

    held_at: str  # the loop, if it is held there
    is_held_elsewhere: bool
    progress: dict[str, int]  # its counts of collectives, of STEPS and of LOGS
    is_in_loop: bool
    has_trained: bool
    is_in_other_loop: bool  # it trains or logs, and passes no top: the loop is a library's


class PointOffer(TypedDict):
    """A point from which a rank can go on."""

    counts: Counts | None  # of collectives there. None if it waits in one that some rank has not begun.
    must_not_have_advanced: bool  # it is exact only if the ranks have finished no collective since
    place: str
    iterations: list[int | None]  # of each loop around it


class PointOffers(TypedDict):
    offers: list[PointOffer]  # the best first
    counts: Counts  # when it was cut off
    has_looped: bool
    has_trained: bool
    where: str  # it was cut off
    problem: str  # why it has no better offer


class CutOffCell(TypedDict):
    """A cell that a rank can go on with, or cannot."""

    run: str  # names the cell's run, through all its resumptions
    number: int  # in the notebook's prompt
    source: str
    ranks: str
    problem: str


class Readiness(TypedDict):
    problem: str
    notes: list[str]
    runs_prefix: str
    rows: dict[str, Any]  # the rows of metrics that will be logged again, by run


class Completions(TypedDict):
    matches: list[str]
    start: int
    end: int


# "dependent" is a scheduler, scaler or average, "synced" is what the user has given to `keep_in_sync`, and
# "module" is a module that no framework has wrapped.
Role = Literal["model", "buffers", "optimizer", "dependent", "synced", "module"]


class PartView(TypedDict):
    """One object with training state, as one rank has it."""

    name: str
    role: Role
    model: str  # the name of what an optimizer trains
    ranks: str  # those that should have it
    group: str  # the process group through which it can be copied
    is_sharded: bool  # each of the ranks is meant to have other values
    optimizer: str  # the key of the optimizer to which a dependent belongs
    updates: int  # finished in the latest cell
    mid_update: bool  # another one was begun
    behind: str  # the name of an optimizer after whose last step it was not updated, though it was due
    changed: bool  # in the latest cell
    gradients: bool  # its gradients have changed in that cell
    mid_iteration: bool
    structure: str
    # These are empty unless they were asked for.
    digest: str
    baseline: str  # the digest from before the cell changed it
    samples: Sequence[str]  # of an optimizer's parameters: before its last update, and now


class TrainingSurvey(TypedDict):
    cell: int  # the latest that this rank ran
    raised: bool  # an error of its own ended that
    mid_iteration: bool  # true of any model that is not replicated
    parts: dict[str, PartView]
    loaders: dict[str, list[str]]  # their positions, by name


class SaveContents(TypedDict):
    """What a rank has pickled for a snapshot."""

    blobs: dict[str, int]  # sizes, by hash
    equal_on: dict[str, str]  # for each variable, the ranks that are known to have the same value
    failed: dict[str, str]  # reasons, by variable
    lost_tensors: list[str]  # those of them that hold tensors or models which no saved variable has
    shards: str  # the ranks that hold shards of its variables
    replica_of: list[int]  # the absent ranks whose shards are the same as its own
    digests: dict[str, str]  # of its named weights, and of the values that training has changed
    step: int | None
    position: int | None  # of the logged step at which it is held
    versions: Sequence[str]  # of torch and Python
    cut_off: CutOffCell | None  # the cell that can go on from the snapshot
    offer: PointOffer | None  # its point, if that cell is running
    work: int  # as in `Vitals`
    free_memory: int  # on its host, or 0 if that was not asked for


class Written(TypedDict):
    sizes: dict[str, int]  # of the rank's files
    changed: list[str]  # the blobs that another thread has changed since they were hashed


class Restored(TypedDict):
    unsaved: dict[str, str]  # reasons, by variable
    lost_tensors: list[str]  # as in `SaveContents`
    failed: dict[str, str]
    # These two are for `--only`.
    names: list[str]  # all that were loaded
    stale: list[str]  # the other variables that hold a model or an optimizer which is replaced
    # The rest is for a rank that was dead.
    older: list[str]  # taken from its own earlier snapshot
    lost: list[str]
    changed: list[str]  # a peer's, which has changed since it was last seen to be equal
    outdated: list[str]  # with values of its own from that time, where the peer's have changed since
    sampled: list[str]  # a peer's, of which only samples were compared


class IntoPlan(TypedDict):
    loaded: list[str]
    lacks_model: bool  # the snapshot has a trained model, and the rank has nothing to load one into
    left: dict[str, str]  # reasons, by the name of what stays in the snapshot
    stays: dict[str, str]  # the present values that differ from the snapshot's, which training did not change
    fresh: list[str]  # training state of which the snapshot has nothing
    refused: dict[str, str]  # reasons, by name


class LeftOut(TypedDict):
    names: list[str]  # with the variables that hold them
    in_use: list[str]  # those that the rank has now
    has_tensors: bool


class Progress(TypedDict):
    position: int  # it grows when the cell passes a place at which it can be held
    bytes: int  # of the latest save or restore


class Endpoint(TypedDict):
    """Where a process listens for a transfer."""

    host: str
    folder: str | None  # of a socket for those on that host
    url: str | None  # for the others
    key: str | None


class Download(TypedDict):
    """Where packed variables can be fetched."""

    endpoint: Endpoint
    sizes: Sequence[Any]


class Listening(TypedDict):
    """Where a rank listens in a push, if it does."""

    kernel: Endpoint | None
    children: Endpoint | None
