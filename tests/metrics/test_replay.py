"""What a reloaded page is sent, through a real kernel. This test's client plays both pages."""

import json
import time

from tests.support.kernel import Cell


class Page:
    def __init__(self, kernel):
        self.kernel = kernel
        messages = kernel.finish(self.run("first", "pass")).messages
        opened = [each["content"] for each in messages if each["msg_type"] == "comm_open"]
        (self.widget,) = [each["comm_id"] for each in opened if "_esm" in each["data"]["state"]]

    def send(self, kind, content, metadata=None):
        request = self.kernel.client.session.msg(kind, content, metadata=metadata)
        self.kernel.client.shell_channel.send(request)
        return self.kernel.cells.setdefault(request["msg_id"], Cell(request["msg_id"]))

    def run(self, cell_id, code):
        content = {"code": code, "silent": False, "allow_stdin": True, "stop_on_error": False}
        return self.send("execute_request", content, {"cellId": cell_id, "deletedCells": []})

    def ask(self, data):
        question = self.send("comm_msg", {"comm_id": self.widget, "data": data})

        def sent(kind):
            return [each for each in question.messages if each["msg_type"] == kind]

        self.kernel.wait_until(
            lambda: any(each["content"]["execution_state"] == "idle" for each in sent("status"))
        )
        return sent("comm_msg")

    def unsaved(self, saved_at=0):
        question = {"topic": "unsaved", "page": "a reloaded page", "savedAt": saved_at}
        answers = self.ask({"method": "custom", "content": question})
        executions = [each["content"]["data"]["content"]["execution"] for each in answers]
        return {each["cell"]: each for each in executions}


def test_the_outputs_are_as_they_stand_under_the_cell_and_the_widgets_state_stays_small(new_kernel):
    kernel = new_kernel()
    page = Page(kernel)
    shows = """%ezpz_metrics --list
from IPython.display import clear_output, display
clear_output(wait=True)
print("one", flush=True); print("two", flush=True)
display("old", display_id=True).update("new")
1 / 0"""
    kernel.finish(page.run("shows", shows))
    kernel.finish(page.run("local", "print('not ours')"))
    executions = page.unsaved()
    assert list(executions) == ["shows"] and not executions["shows"]["running"]
    text, shown, error = executions["shows"]["outputs"]
    assert (text["text"], shown["data"], error["ename"]) == (
        "one\ntwo\n",
        {"text/plain": "'new'"},
        "ZeroDivisionError",
    )
    assert not page.unsaved(saved_at=time.time() + 60)

    kernel.finish(page.run("shows", "print('run again, without ezpz_nb')"))
    assert not page.unsaved()

    charts = """import json, random
with open("run.jsonl", "w") as file:
    print(json.dumps({"format": "ezpz_nb.metrics", "version": 1, "name": "long", "started": 0, "world_size": 1}), file=file)
    for step in range(500):
        print(json.dumps({"step": step, "rank": 0, "time": step, "metrics": {"loss": random.random()}}), file=file)
for _ in range(17):
    %ezpz_metrics --plot --run run.jsonl"""
    assert kernel.finish(page.run("charts", charts)).ok
    assert len(page.ask({"method": "custom", "content": {"topic": "dashboards"}})) >= 16
    if kernel.value("__import__('ipykernel').version_info[0]") >= 7:  # before, plotly.js is in the state
        (state,) = page.ask({"method": "request_state"})
        assert len(json.dumps(state["content"])) < 60_000 and not state["buffers"]
