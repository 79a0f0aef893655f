"""The workers that run the tests side by side each collect them, and must arrive at the same ids."""

import subprocess
import sys


def test_no_test_id_depends_on_the_time_or_the_process(request):
    tests = request.session.items
    files = sorted({str(test.path) for test in tests})
    collected_again = subprocess.run(
        [sys.executable, "-m", "pytest", "--collect-only", "--quiet", "-m", "", *files],
        cwd=request.config.rootpath,
        capture_output=True,
        text=True,
        check=True,
    )
    changed = {test.nodeid for test in tests} - set(collected_again.stdout.splitlines())
    assert not changed, "Give the parameters of these tests fixed ids, with ids=[...]."
