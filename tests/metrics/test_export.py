"""Our outputs in a sanitized HTML export."""

import pandas as pd
import pytest
from nbconvert import filters

from ezpz_nb.protocol.status import ClusterStatus, RankStatus
from ezpz_nb.server.sanitizing import clean_html
from ezpz_nb.views import charts, dashboard
from ezpz_nb.views.status import status_html
from tests.metrics.helpers import dashboard_data, picture_in

RUNS = dashboard_data({0: [(0, {"loss": 2.0}), (1, {"loss": 1.0})]}, "<b>name")["runs"]


def test_the_chart_keeps_its_picture_and_colours_and_a_name_stays_text():
    markup = dashboard.as_html("id", RUNS, [], dashboard.Style())
    cleaned = clean_html(markup)
    assert picture_in(cleaned) == picture_in(markup)
    assert f'style="color:{charts.colour(0)}"' in cleaned
    assert cleaned.count("&lt;") == 1 and "&lt;b&gt;name" in cleaned


def test_a_plot_and_the_table_of_ranks_pass_unchanged():
    status = ClusterStatus("idle", (RankStatus(0, "host", "cpu", 1, "idle", 10**8),))
    for markup in (charts.as_image(charts.draw(RUNS), "Metrics"), status_html(status)):
        assert clean_html(markup) == markup


def test_a_data_frame_stays_a_table():
    cleaned = clean_html(pd.DataFrame({"loss": [1.5]})._repr_html_())
    assert "<th>loss</th>" in cleaned and "<td>1.5</td>" in cleaned and "&lt;" not in cleaned


@pytest.mark.parametrize(
    ("inside", "left"),
    [
        ("<script>alert(1)</script><style>p{color:red}</style>text", "text"),
        ('<img src="x" onerror="alert(1)">', "<img>"),
        ('<a href="javascript:alert(1)">link</a>', "link"),
        ('<p style="position:fixed;background:url(x);color:red">', '<p style="color:red"></p>'),
        ("<b title='\"><script>'>", '<b title="&quot;&gt;&lt;script&gt;"></b>'),
        ("</td><!-- <script> -->&lt;i&gt;", "&lt;i&gt;"),
    ],
)
def test_an_output_that_claims_to_be_ours_runs_and_fetches_nothing(inside, left):
    assert clean_html(f'<div class="ezpz-profile">{inside}') == f'<div class="ezpz-profile">{left}</div>'


def test_other_html_is_left_to_nbconvert():
    markup = '<div class="theirs"><img src="data:image/svg+xml;base64,AAAA"></div>'
    assert clean_html(markup) == filters.clean_html(markup)
