import pytest
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb import UsageError
from ezpz_nb.job import expand_hostlist
from ezpz_nb.job.hosts.hostlist import HostIndex, expand_counts, format_counts, same_host


@pytest.mark.parametrize(
    "text, hosts",
    [
        ("nid[001-004,007]", "nid001 nid002 nid003 nid004 nid007"),
        ("gpu-b24", "gpu-b24"),
        ("a b,c\td", "a b c d"),
        ("n[8-11,2]", "n8 n9 n10 n11 n2"),
        ("n[098-101]", "n098 n099 n100 n101"),
        ("r[0-1]_b[2,3]", "r0_b2 r0_b3 r1_b2 r1_b3"),
        ("n[0-2]-ib0,login", "n0-ib0 n1-ib0 n2-ib0 login"),
        ("10.0.0.[1-2]", "10.0.0.1 10.0.0.2"),
        ("a,,a,", "a a"),
        ("", ""),
    ],
)
def test_hostlist(text, hosts):
    assert expand_hostlist(text) == hosts.split()


@pytest.mark.parametrize("text", ["n[1-", "n1]", "n[]", "n[3-1]", "n[a-c]", "n[[1]]", "n[1,,2]", "n[١-٢]"])
def test_a_malformed_hostlist_is_refused_with_an_example(text):
    with pytest.raises(UsageError, match=r"node\[01-04,07\]"):
        expand_hostlist(text)


@pytest.mark.parametrize("name", ["-oProxyCommand=x", "a;b", "$(id)", "a`b`", "a/b", "me@a", "a|b", "a\0"])
def test_a_name_that_ssh_or_a_shell_would_interpret_is_refused(name):
    with pytest.raises(UsageError, match="not a host name"):
        expand_hostlist(name)


@pytest.mark.parametrize("text", ["n[0-100000]", "n[0-99999999999999]", "a[1-999]b[1-999]", "a[1-99999],b,c"])
def test_more_than_100000_hosts_are_refused(text):
    with pytest.raises(UsageError, match="100,000 hosts"):
        expand_hostlist(text)


def test_exactly_100000_hosts_are_accepted():
    assert len(expand_hostlist("n[1-100000]")) == 100_000


@given(st.text("n01-[], .", max_size=9))
def test_any_text_gives_plain_names_or_a_usage_error(text):
    try:
        hosts = expand_hostlist(text)
    except UsageError:
        return
    assert all(host[0] in "n01" and not set(host) & set("[], ") for host in hosts)


def test_counts():
    assert expand_counts("2(x3),1") == (2, 2, 2, 1)
    assert format_counts([72, 72, 36]) == "72(x2),36"
    for text in ("2(x", "two", "1(x999999999)"):
        with pytest.raises(UsageError, match=r"2\(x3\),1"):
            expand_counts(text)


@given(st.lists(st.integers(1, 3), min_size=1))
def test_counts_survive_a_round_trip(counts):
    assert expand_counts(format_counts(counts)) == tuple(counts)


def test_short_and_long_names():
    assert same_host("N1", "n1.site.org.")
    assert not same_host("n1", "n10")
    assert not same_host("n1.east.org", "n1.west.org")
    assert not same_host("10.0.0.1", "10.0.0.11")


@given(
    st.lists(
        st.lists(st.sampled_from(["a", "B", "b", "1"]), min_size=1, max_size=4).map(".".join), min_size=1
    )
)
def test_the_index_finds_the_first_host_that_is_the_same(names):
    wanted, *hosts = names
    expected = next((number for number, host in enumerate(hosts) if same_host(wanted, host)), None)
    assert HostIndex(hosts).find(wanted) == expected
