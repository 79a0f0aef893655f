"""Worker processes that use what cells define."""

from tests.notebook.helpers import on_ranks

DEFINITIONS = """
import concurrent.futures, dataclasses, functools, multiprocessing, os, pickle, socket
gain, level, table, guard = 2, None, {}, socket.socket()
@dataclasses.dataclass
class Outcome: value: int
class Refusal(Exception): pass
def prepare(n):
    global level, guard
    level, table['n'], guard = n, n, socket.socket()
@functools.lru_cache
def main(x): return x * gain
def work(x):
    assert guard.fileno() >= 0
    return pickle.loads(pickle.dumps(Outcome(main(x) + level + table['n'])))
def refuse(outcome): raise Refusal(isinstance(outcome, Outcome))
"""


def on_one_rank(nb, code):
    return on_ranks(nb, code, "--ranks 1")


def test_a_spawned_pool_runs_cell_code_and_follows_later_cells(nb):
    nb.run("bonus = 7\ndef pushed(x): return x + bonus + rank\n%ezpz_push pushed")
    code = """pool = multiprocessing.get_context('spawn').Pool(2, prepare, (10,))
assert pool.map_async(work, range(3)).get(60) == [Outcome(20), Outcome(22), Outcome(24)]
assert [*pool.imap(lambda x: x + gain, [1, 2])] == [3, 4] and pool.apply(pushed, (1,)) == 9
try: pool.apply_async(refuse, (Outcome(1),)).get(60)
except Refusal as error: print('refused', error)"""
    try:
        text = on_one_rank(nb, DEFINITIONS + code).text
        assert "refused True" in text and text.count("Workers do not get `guard`") == 1
        on_one_rank(nb, "gain = 3; assert pool.map_async(work, [1] * 4).get(60) == [Outcome(23)] * 4")
        code = "def locked(connection=guard): pass\npool.apply_async(locked).get(60)"
        assert "`locked` cannot be sent to a worker" in nb.fail(f"%%distributed --ranks 1\n{code}").error
    finally:
        on_one_rank(nb, "pool.terminate(); del pool, guard, locked")


def test_an_executor_with_a_fork_server_runs_cell_code(nb):
    code = """context = multiprocessing.get_context('forkserver')
with concurrent.futures.ProcessPoolExecutor(1, context, prepare, (1,)) as executor:
    assert [*executor.map(work, [1, 2], timeout=60)] == [Outcome(4), Outcome(6)]
    assert isinstance(executor.submit(refuse, 1).exception(60), Refusal)
del executor, guard"""
    on_one_rank(nb, DEFINITIONS + code)


def test_forked_workers_use_their_own_globals_and_share_tensors(nb):
    code = """def bump(tensor):
    assert guard.fileno() >= 0
    return Outcome(tensor.add_(gain).item())
shared = torch.zeros(1).share_memory_()
with torch.multiprocessing.get_context('fork').Pool(1) as pool:
    assert pool.apply_async(bump, (shared,)).get(60) == Outcome(2) and shared == 2
del pool, guard"""
    assert "Workers do not get" not in on_one_rank(nb, DEFINITIONS + code).text


def test_a_script_with_a_spawned_pool_can_run_twice(nb, tmp_path):
    script = tmp_path / "pooled.py"
    script.write_text("""import multiprocessing
class Answer: pass
def ask(): return Answer()
if __name__ == '__main__':
    with multiprocessing.get_context('spawn').Pool(1) as workers:
        answer = workers.apply_async(ask).get(60)
    print('mine' if isinstance(answer, Answer) else 'other')""")
    assert on_one_rank(nb, f"%run {script}\nfirst = answer").text == "[1] mine\n"
    mine, notice = on_one_rank(nb, f"%run {script}").text.splitlines()
    assert mine == "[1] mine" and "`Answer` has a new definition, but `first` still" in notice
    on_one_rank(nb, "del first, answer, workers")
