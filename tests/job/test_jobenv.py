import json
import os

import pytest

from ezpz_nb import UsageError
from ezpz_nb.job import find_allocation, jobenv
from tests.job import qstat


def save(site, job_id="5.pbs"):
    nodefile = site.file(f"{job_id}.nodes", "a\na\nb\nb\n")
    return jobenv.save({**site.environ, "PBS_JOBID": job_id, "PBS_NODEFILE": nodefile, "API_KEY": "secret"})


def test_a_loaded_job_is_used_until_it_is_unloaded(site):
    qstat.install(site, {"5.pbs": qstat.job()})
    saved = save(site)
    os.remove(saved.nodefile)  # as on a login node
    assert find_allocation(None, site.environ).scheduler is None
    jobenv.load(None, site.environ)
    job = find_allocation(None, site.environ)
    assert (job.job_id, job.hosts, job.slots) == ("5.pbs", ("a", "b"), (2, 2))
    assert find_allocation(None, {**site.environ, **dict(job.variables)}).slots == (2, 2)
    assert jobenv.unload(site.environ)
    assert find_allocation(None, site.environ).scheduler is None


def test_the_file_is_private_and_holds_only_the_schedulers_variables(site):
    path = save(site).path
    assert path.stat().st_mode & 0o777 == 0o600
    assert "secret" not in path.read_text()


def test_a_shell_in_its_own_job_ignores_the_loaded_one(site):
    jobenv.load(save(site).allocation.job_id, site.environ)
    assert find_allocation(None, {**site.environ, "LSB_HOSTS": "c"}).hosts == ("c",)


def test_a_finished_job_is_refused_on_load_and_on_use(site):
    qstat.install(site, {"5.pbs": qstat.job()})
    saved = save(site)
    jobenv.load("5", site.environ)
    site.program("qstat", "echo 'qstat: 5.pbs Job has finished, use -x' >&2; exit 35")
    exported = {**site.environ, **dict(saved.allocation.variables), jobenv.EXPORTED: str(saved.path)}
    for environ, remedy in ((site.environ, "jobenv unload"), (exported, "new shell")):
        with pytest.raises(UsageError, match=f"PBS job 5.pbs has finished.*{remedy}"):
            find_allocation(None, environ)
    with pytest.raises(UsageError, match="has finished"):
        jobenv.load(None, site.environ)


def test_without_qstat_the_deleted_nodefile_shows_the_end(site):
    os.remove(save(site).nodefile)
    with pytest.raises(UsageError, match="has finished"):
        jobenv.load(None, site.environ)


def test_it_does_not_guess_between_running_jobs(site):
    save(site, "5.pbs")
    save(site, "6.pbs")
    with pytest.raises(UsageError, match="Several saved jobs"):
        jobenv.load(None, site.environ)
    assert jobenv.load("6", site.environ).allocation.job_id == "6.pbs"
    with pytest.raises(UsageError, match="No job 8 has been saved"):
        jobenv.load("8", site.environ)


def test_a_saved_job_that_an_editor_turned_into_utf_16_loads(site):
    path = save(site).path
    path.write_text(path.read_text(), encoding="utf-16")
    jobenv.load(None, site.environ)
    assert find_allocation(None, site.environ).hosts == ("a", "b")


def test_saving_needs_a_job(site):
    with pytest.raises(UsageError, match="in no job"):
        jobenv.save(site.environ)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"version": 2}, "upgrade ezpz_nb"),
        ({"hosts": ["-x"]}, "damaged"),
        ({"variables": {"A;B": "1"}}, "damaged"),
        ({"slots": [1]}, "damaged"),
        ({"slots": [float("inf"), 1]}, "damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(site, change, message):
    path = save(site).path
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    with pytest.raises(UsageError, match=message):
        jobenv.load(None, site.environ)
