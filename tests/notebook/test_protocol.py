"""The small parsers, and the decisions that recovery takes from counts."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ezpz_nb.protocol import events
from ezpz_nb.protocol.collective_counts import blocked_groups, ranks_ahead
from ezpz_nb.protocol.errors import UsageError
from ezpz_nb.protocol.ranks import format_ranks, parse_ranks
from ezpz_nb.protocol.reports import read_report, write_report
from ezpz_nb.protocol.status import ClusterStatus, RankStatus
from ezpz_nb.session import arguments
from ezpz_nb.session.faults import hangs
from ezpz_nb.views.status import status_html, status_text


@given(st.sets(st.integers(0, 40), min_size=1))
def test_ranks_survive_being_written_and_read(ranks):
    assert parse_ranks(f"[{format_ranks(ranks)}]", 41) == tuple(sorted(ranks))


@given(st.text("0123456789,- x²", max_size=30))
def test_any_text_gives_ranks_in_range_or_a_usage_error(text):
    try:
        assert all(0 <= rank < 8 for rank in parse_ranks(text, 8))
    except UsageError as error:
        assert ":" in str(error)


@given(st.lists(st.text("a #'\"=-", max_size=6)))
def test_quoted_words_come_back_whole_before_a_comment(words):
    assert arguments.split(shlex.join(words) + " # it's a comment") == words


@pytest.mark.parametrize(
    "line, parts",
    [
        ("print(1)", ("", "print(1)")),
        ("--ranks 0,2 --timeout=3 x -- y", ("--ranks 0,2 --timeout=3", "x -- y")),
        ("--profile torch.ones(1)", ("--profile", "torch.ones(1)")),
        ("--profile python f()", ("--profile python", "f()")),
    ],
)
def test_the_line_form_parts_flags_from_code(line, parts):
    assert arguments.split_statement(line) == parts


@given(st.text())
def test_events_survive_the_wire(text):
    sent = [
        events.Text(1, "stdout", text),
        events.Finished(1, events.Failure("error", "E", text, "")),
    ]
    assert events.decode(events.encode(3, sent)) == (3, sent)


@given(st.text(), st.integers(1, 3000))
def test_a_report_is_one_short_line_with_the_end_of_the_output(tmp_path_factory, text, times):
    path = tmp_path_factory.getbasetemp() / "report"
    with path.open("wb") as file:
        write_report(file.fileno(), "ended", 7, text * times, code=-9)
    line = path.read_text()
    report = read_report(f"<launcher's label> {line}")
    assert len(line) <= 4000 and line.count("\n") == 1
    assert (report["pid"], report["code"]) == (7, -9) and (text * times).endswith(report["output"])


def test_only_groups_that_wait_for_a_finished_rank_are_blocked():
    ledgers = {0: {"all": 5, "pair": 1}, 1: {"all": 5, "pair": 2, "other": 9}, 2: {"all": 5, "other": 8}}
    assert blocked_groups(ledgers, gone=[0]) == {"pair"}
    assert blocked_groups(ledgers, gone=[1]) == set()
    assert ranks_ahead(ledgers) == {1}
    assert blocked_groups({0: {"g|1>0": 1}, 1: {}, 2: {}}, gone=[1]) == {"g"}
    assert blocked_groups({0: {"g|1>0": 1}, 1: {}, 2: {}}, gone=[2]) == set()


def test_a_hang_of_a_thousand_ranks_takes_a_few_lines():
    def probe(count, call, where):
        return {"counts": {"all": count}, "call": call, "where": where, "unsettled": False, "updating": False}

    snapshot = {rank: probe(2, "barrier", "line 3") for rank in range(1024)}
    snapshot[7] = probe(1, "", "line 2")
    del snapshot[9]
    assert hangs.explain(snapshot, 1024, range(1024), range(1024)).splitlines()[1:4] == [
        "  ranks 0-6,8,10-1023: waiting in barrier at line 3",
        "  rank 7: running at line 2",
        f"  rank 9: {hangs.NO_ANSWER}",
    ]


def test_the_status_table_escapes_hosts_and_keeps_ranks_in_trouble():
    ranks = [
        RankStatus(rank, "<b>", "cpu", 1, "dead" if rank == 900 else "idle", 10**9) for rank in range(1024)
    ]
    status = ClusterStatus("broken", tuple(ranks), time_left=3725)
    assert status_html(status).count(">&lt;b&gt;</td>") == 64
    assert "\n900 " in status_text(status) and "1023 idle, 1 dead" in status_text(status)
    assert "1:02:05 left" in status_text(status)
