"""Widgets on the ranks, as a front end hears of them."""

import re

import ipykernel
import pytest

from ezpz_nb.protocol.events import WIDGET_VIEW
from tests.notebook.helpers import by_rank, fails_on_ranks, on_ranks


@pytest.fixture
def nb(nb, monkeypatch):
    """Also records the messages of comms, which belong to no cell."""
    messages, receive = [], nb.client.get_iopub_msg

    def receive_and_record():
        messages.append(receive())
        return messages[-1]

    monkeypatch.setattr(nb.client, "get_iopub_msg", receive_and_record)
    monkeypatch.setattr(nb, "comm_messages", messages, raising=False)
    on_ranks(nb, "import ipywidgets as W; from tqdm.notebook import tqdm, trange")
    return nb


def model_of(cell):
    (view,) = cell.data(WIDGET_VIEW)
    return view["model_id"]


def messages_of(nb, model):
    return [message for message in nb.comm_messages if message["content"].get("comm_id") == model]


def state_of(nb, model):
    states = (message["content"]["data"].get("state", {}) for message in messages_of(nb, model))
    return {name: value for state in states for name, value in state.items()}


def tell(nb, model, data, buffers=()):
    message = nb.client.session.msg("comm_msg", {"comm_id": model, "data": data})
    nb.client.session.send(nb.client.shell_channel.socket, message, buffers=list(buffers))
    return message["header"]["msg_id"]


def answers_to(nb, request):
    return [message for message in nb.comm_messages if message["parent_header"].get("msg_id") == request]


def test_a_widget_follows_later_cells_with_few_messages_and_a_true_text(nb):
    cell = on_ranks(nb, "bar = W.IntProgress(max=3000)\nbar")
    model = model_of(cell)
    on_ranks(nb, "for i in range(3001): bar.value = i")
    assert state_of(nb, model)["value"] == 3000 and len(messages_of(nb, model)) < 300
    assert cell.text == "[0-1] IntProgress(value=3000, max=3000)\n" and model_of(cell) == model
    on_ranks(nb, "bar.close()")
    assert messages_of(nb, model)[-1]["msg_type"] == "comm_close"
    assert cell.text == "" and not cell.data(WIDGET_VIEW)


def test_another_ranks_widget_is_text_that_follows(nb):
    cell = on_ranks(nb, "label = W.Label('a')\nlabel", "--ranks 1")
    on_ranks(nb, "label.value = 'b'", "--ranks 1")
    assert cell.text == "[1] Label(value='b')\n" and not cell.data(WIDGET_VIEW)


def test_a_late_first_rank_takes_the_place_of_the_text(nb, tmp_path):
    wait = f"while not rank and not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.02)"
    cell = nb.send(f"%%distributed\nimport os, time\n{wait}\nW.Label(str(rank))")
    nb.wait_for_text(cell, "[1] Label")
    (tmp_path / "go").touch()
    assert nb.finish(cell).text == "[0] Label(value='0')\n" and model_of(cell)


def test_bytes_travel_both_ways_and_a_reloaded_page_gets_the_latest(nb):
    model = model_of(on_ranks(nb, "image = W.Image(value=b'\\x00\\xff')\nimage"))
    on_ranks(nb, "image.value = b'\\xfe'")
    assert [bytes(each["buffers"][0]) for each in messages_of(nb, model)] == [b"\x00\xff", b"\xfe"]
    tell(nb, model, {"method": "update", "state": {"width": "7"}, "buffer_paths": [["value"]]}, [b"\x01"])
    nb.wait_until(lambda: by_rank(nb, "(image.width, bytes(image.value))") == [("7", b"\1"), ("", b"\xfe")])
    nb.comm_messages.clear()
    tell(nb, model, {"method": "request_state"})
    nb.wait_until(lambda: messages_of(nb, model))
    assert state_of(nb, model)["_model_name"] == "ImageModel" and state_of(nb, model)["width"] == "7"
    assert bytes(messages_of(nb, model)[0]["buffers"][0]) == b"\x01"


def test_a_click_arrives_during_a_background_cell_and_its_error_is_not_the_cells(nb):
    code = """import threading
button, clicked = W.Button(), threading.Event()
button.on_click(lambda _: 1 / 0); button.on_click(lambda _: clicked.set())
display(button)
if rank == 0: assert clicked.wait(30)"""
    cell = on_ranks(nb, code, "--background")
    nb.wait_until(lambda: cell.data(WIDGET_VIEW))
    tell(nb, model_of(cell), {"method": "custom", "content": {"event": "click"}})
    nb.run("%ezpz_cluster wait")
    assert "ZeroDivisionError" in cell.text


@pytest.mark.skipif(ipykernel.version_info < (7,), reason="ipykernel 6 reads no message during a cell")
def test_a_foreground_loop_sees_each_drag_and_click_once(nb):
    code = """import time
slider, button, clicks = W.IntSlider(), W.Button(), []
button.on_click(clicks.append)
display(slider, button)
while rank == 0 and (slider.value, len(clicks)) != (2, 1): time.sleep(0.01)
slider.value = 9"""
    cell = nb.send(f"%%distributed\n{code}")
    nb.wait_until(lambda: len(cell.data(WIDGET_VIEW)) == 2)
    slider, button = (view["model_id"] for view in cell.data(WIDGET_VIEW))

    # The page sends a widget's next value only after the status "idle" for the last one.
    drag = tell(nb, slider, {"method": "update", "state": {"value": 1}})
    nb.wait_until(lambda: len(answers_to(nb, drag)) == 3)
    echo, *statuses = (message["content"] for message in answers_to(nb, drag))
    assert echo["data"] == {"method": "echo_update", "state": {"value": 1}}
    assert [status["execution_state"] for status in statuses] == ["idle", "busy"]
    tell(nb, slider, {"method": "update", "state": {"value": 2}})
    tell(nb, button, {"method": "custom", "content": {"event": "click"}})
    assert nb.finish(cell).ok

    tell(nb, button, {"method": "update", "state": {"description": "the last message"}})
    nb.wait_until(lambda: by_rank(nb, "button.description")[0])
    assert by_rank(nb, "(slider.value, len(clicks))")[0] == (9, 1) and state_of(nb, slider)["value"] == 9


def test_an_output_widget_captures_but_does_not_swallow_an_error(nb):
    code = """out = W.Output(); display(out)
with out: print('gone')
out.clear_output(wait=True)
with out: print('<b>', rank); handle = display('old', display_id=True)
handle.update('new'); print('outside')"""
    cell = on_ranks(nb, code)
    stream, shown = state_of(nb, model_of(cell))["outputs"]
    assert (stream["text"], shown["data"]) == ("<b> 0\n", {"text/plain": "'new'"})
    assert cell.stream("stdout") == "[0-1] outside\n" and "<b> 0\n      'new'" in cell.text
    assert "ZeroDivisionError" in fails_on_ranks(nb, "with out: 1 / rank").error
    assert on_ranks(nb, "print('free')").text == "[0-1] free\n"


def test_cleared_widgets_stay_away(nb):
    code = """from IPython.display import clear_output
label = W.Label('a'); display(label); dist.barrier(); __import__('time').sleep(0.2)
clear_output(); label.value = 'b'; print('after')"""
    assert on_ranks(nb, code).text == "[0-1] after\n"


def test_the_notebook_bar_takes_its_own_arguments(nb):
    code = """for _ in trange(2, ncols='100%', colour='red', desc='<a>'): pass
for _ in trange(2, display=False): pass
bar = tqdm(total=4, display=False, dynamic_ncols=True); bar.update(4); bar.close(); bar.container"""
    cell = on_ranks(nb, code)
    assert re.fullmatch(r"\[0-1\] <a>: 100%\|█+\| 2/2 .*\n\[0-1\] 100%\|█+\| 4/4 .*\n", cell.text)
    assert len(cell.data(WIDGET_VIEW)) == 2


def test_without_a_page_a_widget_is_its_last_text(nb):
    code = "slider = W.IntSlider(); display(slider); slider.value = 5"
    cell = nb.run(f"%%capture captured\nget_ipython().run_cell_magic('distributed', '', {code!r})")
    assert not cell.outputs and nb.value("captured.stdout") == "[0-1] IntSlider(value=5)\n"
