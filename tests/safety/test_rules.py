"""The rules of autosave, which need no ranks: its times, its files, and the snapshots that it removes."""

import json
import os
import random
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb import Cluster
from ezpz_nb.job.hosts.allocation import Allocation
from ezpz_nb.job.launch.spares import without_spares
from ezpz_nb.protocol.errors import StartError, UsageError
from ezpz_nb.protocol.status import ClusterStatus
from ezpz_nb.session import arguments
from ezpz_nb.session.snapshots import layout, retention, schedule
from ezpz_nb.snapshot import folders
from ezpz_nb.views.status import describe_idle_job

NOTEBOOK = {"path": "a.ipynb", "kernel": None}
PARENT = Path("/snapshots")


def snapshot(number, **fields):
    path = PARENT / f"2027-01-01-{number:06}-abcdefgh"
    usual = folders.Snapshot(
        path, number, 2, number, "autosave", "c", "2", "3", "files-a", {}, notebook=NOTEBOOK
    )
    return replace(usual, **fields)


@given(st.floats(1e-3, 1e4), st.floats(0.001, 1), st.none() | st.floats(0, 1e7))
def test_a_death_costs_little_and_so_does_saving(duration, share, time_without_death):
    cost = schedule.Cost(share * duration, duration)
    interval = schedule.interval(cost, time_without_death)
    assert interval + duration <= max(300, 20 * duration) * 1.000001
    assert cost.stall / interval < 0.02 or (share > 0.3 and duration > 5)
    assert interval <= schedule.interval(cost, None)


def test_small_state_is_saved_within_15_seconds_and_more_often_after_a_death():
    assert schedule.first_delay(schedule.Cost.guess(200 << 20)) < 12
    assert (
        schedule.interval(schedule.Cost(0.05, 0.2), 10)
        < 5
        < 250
        < schedule.interval(schedule.Cost(0.05, 0.2), None)
    )


def test_the_margin_ahead_of_a_jobs_end_follows_measured_saves():
    assert schedule.margin(schedule.Cost.guess(60 * 10**9), is_measured=False) == 720
    assert schedule.margin(schedule.Cost(10, 40), is_measured=True) == 240


@pytest.mark.parametrize(
    "first",
    [
        {"reason": "save"},
        {"path": PARENT / "best"},
        {"path": Path("/elsewhere/2027-01-01-000000-abcdefgh")},
        {"notebook": {"path": "b.ipynb", "kernel": None}},
        {"notebook": None},
    ],
)
def test_only_this_notebooks_older_autosaves_are_removed_whatever_their_cluster(first):
    listed = [
        snapshot(0, **first),
        snapshot(1, cluster="old"),
        snapshot(2, reason="last save"),
        snapshot(3),
        snapshot(4),
    ]
    assert retention.superseded(listed, NOTEBOOK, "c", [PARENT]) == listed[1:3]


@pytest.mark.parametrize(
    "later",
    [
        {"lost_tensors": ["model"]},
        {"stand_ins": {"1": 0}},
        {"step": None},
        {"cut_off": {"run": "1", "number": 1, "problem": "It was in a generator."}},
    ],
)
def test_the_only_whole_trained_or_resumable_snapshot_stays(later):
    first = snapshot(0, cut_off={"run": "1", "number": 1, "problem": ""})
    listed = [first, *(snapshot(number, **later) for number in (1, 2, 3))]
    assert retention.superseded(listed, NOTEBOOK, "c", [PARENT]) == [listed[1]]


@pytest.mark.parametrize("seed", range(5))
def test_each_blob_has_one_place_and_linked_files_waste_less_than_they_hold(tmp_path, seed):
    rng = random.Random(seed)
    sizes = {f"blob{number}": rng.choice([0, 10, 1 << 20, 9 << 20]) for number in range(40)}
    base = None
    for number in range(6):
        sizes = {key + "'" * (rng.random() < 0.3): size for key, size in sizes.items()}
        held = {rank: {key: size for key, size in sizes.items() if len(key) % 3 != rank} for rank in range(3)}
        folder = tmp_path / str(number) / f"files-{number}"
        folder.mkdir(parents=True)
        planned = layout.plan(held, folder, True, base)
        assert planned.places.keys() == sizes.keys()
        files = dict(planned.linked)
        for key, (file, offset, writer, _) in planned.places.items():
            if writer is None:
                assert [file, offset] == json.loads((base.folder / "blobs.json").read_text())[key]
            else:
                assert key in held[writer] and file not in planned.linked
                files[file] = max(files.get(file, 0), offset + sizes[key])
                (folder / file).touch()
        assert sum(files.values()) - sum(planned.linked.values()) == sum(planned.loads.values())
        assert sum(files.values()) <= 2 * sum(sizes.values())
        planned.write_list(folder, ())
        base = snapshot(number, path=folder.parent, files=folder.name, sizes=files)


def test_a_killed_save_is_cleared_away_and_one_under_way_is_not(tmp_path):
    with subprocess.Popen(["true"]) as ended:
        pass
    for name, host, pid in (
        ("killed", None, ended.pid),
        ("saving", None, os.getpid()),
        ("remote", "other", ended.pid),
    ):
        (tmp_path / name / "files-a").mkdir(parents=True)
        saver = {"host": host or socket.gethostname(), "pid": pid}
        (tmp_path / name / "files-a" / "snapshot.json.saver").write_text(json.dumps(saver))
    folders.remove_unfinished(tmp_path, may_be_saving=True)
    assert sorted(os.listdir(tmp_path)) == ["remote", "saving"]


def test_spares_stand_in_for_hosts_that_do_not_answer():
    job = Allocation(("a", "b", "c", "d"), "slurm", slots=(1, 2, 3, 4))
    assert without_spares(job, 2, bool)[0].hosts == ("a", "b")
    chosen, note = without_spares(job, 2, lambda host: host != "b")
    assert (chosen.hosts, chosen.slots, chosen.job_hosts) == (("a", "c"), (1, 3), job.hosts)
    assert "on b," in note and "Spare: d." in note
    with pytest.raises(StartError, match="get a new job"):
        without_spares(job, 1, lambda host: host > "b")
    with pytest.raises(UsageError, match="leaves no node"):
        without_spares(job, 4, bool)


@pytest.mark.parametrize(
    "flags",
    [
        "--max-restarts -1",
        "--max-restarts 1 --no-autosave",
        "--max-restarts 1 --no-recovery",
        "--spare-nodes -1",
        "--idle-timeout nan",
        "--autosave 1 --no-autosave",
    ],
)
def test_flags_that_cannot_work_are_refused_by_name(flags):
    with pytest.raises(UsageError, match=flags.split()[0]):
        arguments.settings_from(arguments.cluster_parser().read(flags))


def test_no_autosave_turns_every_unasked_save_off():
    by_flag = arguments.settings_from(arguments.cluster_parser().read("--no-autosave"))
    assert by_flag == Cluster(autosave=False).session.settings
    assert not by_flag.saves_last and not by_flag.final_save and Cluster().session.settings.autosave is None


def test_only_a_job_that_has_long_been_idle_is_pointed_out():
    assert "idle for 20 minutes" in describe_idle_job(ClusterStatus("idle", time_left=1, idle_seconds=1200))
    assert not describe_idle_job(ClusterStatus("idle", time_left=1, idle_seconds=60))
    assert not describe_idle_job(ClusterStatus("idle", idle_seconds=1200))
