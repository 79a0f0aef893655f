import pytest

from ezpz_nb.session import arguments

OLD = "-n 4 --tp 2 --autosave 5 --no-recovery --env A=1 --env B=1 --launcher-args=-a --wrapper nice"
JOB = """--nodes 2 --time 1:00:30 --queue debug --scheduler-args="--comment 'a b'" """


def settings(line, old=None):
    return arguments.settings_from(arguments.cluster_parser().read(f"restart {line}"), old)


@pytest.mark.parametrize(
    "old, given, expected",
    [
        (OLD, "", OLD),
        *(
            (OLD, flag, f"{OLD} {flag}")
            for flag in ("--tp 1", "--autosave 0", "--seed 0", "--env B=2 --env C=")
        ),
        (OLD, "--launcher-args=-b --wrapper ''", OLD.replace("=-a --wrapper nice", "=-b")),
        ("--hosts a,b -n 2", "--hostfile f", "--hostfile f -n 2"),
        (JOB, "--nodes 4", f"{JOB} --nodes 4"),
        (JOB, "--time 2h -n 2", f"{JOB} --time 2h -n 2"),
    ],
)
def test_a_flag_that_is_not_given_stays(old, given, expected):
    assert settings(given, settings(old)) == settings(expected)
