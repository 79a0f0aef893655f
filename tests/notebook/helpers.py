import time

import psutil

CLUSTER = "get_ipython().magics_manager.registry['EzpzMagics'].cluster"


def on_ranks(kernel, code, flags=""):
    return kernel.run(f"%%distributed {flags}\n{code}")


def fails_on_ranks(kernel, code, flags=""):
    return kernel.fail(f"%%distributed {flags}\n{code}")


def by_rank(kernel, expression):
    on_ranks(kernel, f"answer = {expression}")
    kernel.run("%ezpz_pull answer --all")
    return kernel.value("answer")


def assert_collectives_work(kernel):
    on_ranks(
        kernel, "total = torch.ones(1, device=device); dist.all_reduce(total); assert total == world_size"
    )


def begin(kernel, code, flags=""):
    """Send a cell, and return once every rank is in it."""
    cell = kernel.send(f"%%distributed {flags}\ndist.barrier(); print('begun')\n{code}")
    kernel.wait_for_text(cell, "begun")
    return cell


def stop(kernel, cell):
    kernel.interrupt()
    kernel.finish(cell, timeout=30)
    assert not cell.ok, cell.text
    return cell


def states(kernel):
    return kernel.value(f"[each.state for each in {CLUSTER}.status().ranks]")


def descendants(kernel):
    return kernel.offspring(kernel.value("__import__('os').getpid()"))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def assert_all_end(processes, seconds=10):
    assert processes
    eventually(lambda: not any(map(is_alive, processes)), seconds)


def completions(nb, code):
    content = nb.client.complete(code, reply=True, timeout=10)["content"]
    return [code[: content["cursor_start"]] + match for match in content["matches"]]
