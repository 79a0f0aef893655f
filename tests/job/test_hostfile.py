import pytest

from ezpz_nb import UsageError, get_nodes_from_hostfile
from ezpz_nb.job.hosts.hostfile import Hosts, parse_hosts, read_hostfile

PLAIN = "n2\nn10\nn1\n"
FORMS = {
    "plain": PLAIN.encode(),
    "no final newline": PLAIN.strip().encode(),
    "repeated": b"n2\nn2\nn10\nn1\nn2\nn10\n",
    "hydra": b"n2:4\nn10:4\nn1:4\n",
    "open mpi": b"n2 slots=4 max_slots=8\nn10\tslots = 4\nn1 max-slots=2\n",
    "host and count": b"n2 4\nn10\t4\nn1 4\n",
    "comments": b"# r\xe9serv\xe9s\n\n  n2  # first\n\t\nn10#second\nn1\n\n",
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "bom": PLAIN.encode("utf-8-sig"),
    "two files joined": "n2\n".encode("utf-8-sig") + "n10\nn1\n".encode("utf-8-sig"),
    "utf-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + PLAIN).encode("utf-16-be"),
    "utf-16 without a bom": PLAIN.encode("utf-16-le"),
    "utf-32": PLAIN.encode("utf-32"),
    "mixed case": b"N2\nn2\nN10\nn1\n",
    "short and long": b"n2\nn2.site.org\nn10\nN10.Site.Org\nn1\n",
    "slurm": b"n[2,10]\nn1\n",
    "commas": b"n2, n10,n1\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_hosts_in_order(tmp_path, form):
    (tmp_path / "hosts").write_bytes(FORMS[form])
    assert get_nodes_from_hostfile(tmp_path / "hosts") == ["n2", "n10", "n1"]


@pytest.mark.parametrize("text", ["a\na\nb\n", "a:2\nb:1\n", "a slots=2\nb\n", "a:1\nb\nA.org:1\n"])
def test_counts_and_repeats_agree(site, text):
    assert read_hostfile(site.file("hosts", text)) == Hosts(("a", "b"), (2, 1))


def test_one_short_name_in_two_domains_is_two_hosts():
    assert parse_hosts("a.east,a.west,10.0.0.1,10.0.0.2").names == (
        "a.east",
        "a.west",
        "10.0.0.1",
        "10.0.0.2",
    )


@pytest.mark.parametrize(
    "line",
    [
        "-oProxyCommand=x",
        "b; ls",
        "b:0",
        "b:four",
        "b:2:3",
        "b slots=",
        "b gpus=4",
        "My hosts",
        "4",
        "b[1-",
        "b\0",
    ],
)
def test_a_bad_line_is_reported_by_number(site, line):
    with pytest.raises(UsageError, match="^Line 3 of the hostfile"):
        read_hostfile(site.file("hosts", f"# hosts\na\n{line}\nc\n"))


def test_a_file_that_is_empty_missing_or_a_folder(site):
    with pytest.raises(UsageError, match="names no host"):
        read_hostfile(site.file("hosts", "# none yet\n"))
    for path in (site.folder / "absent", site.folder):
        with pytest.raises(UsageError, match="Cannot read the hostfile"):
            read_hostfile(path)


def test_the_limit_holds_across_lines(site):
    with pytest.raises(UsageError, match="Line 2 .* 100,000 hosts"):
        read_hostfile(site.file("hosts", "a[1-10]\nb[1-99991]\n"))


def test_a_nodefile_may_have_more_lines_than_the_limit_on_hosts(site):
    assert read_hostfile(site.file("hosts", "a\nb\n" * 60_000)) == Hosts(("a", "b"), (60_000, 60_000))
