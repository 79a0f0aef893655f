"""Makes small random programs of nested loops, calls and jumps. Each notes all that it does in `trace`."""

import random
import textwrap

SET_UP = """
import contextlib, functools, itertools, random, time
from tqdm import tqdm

class Cuts:
    '''It keeps its count where no snapshot and no undoing reaches it.'''
    def __call__(self):
        time.sleep(torch.pace)
        place = len(trace)
        if place in torch.due:
            torch.due.remove(place)
            raise KeyError(place)

class Counted:
    def __init__(self, count): self.left = count
    def __iter__(self): return self
    def __next__(self):
        if not self.left: raise StopIteration
        self.left -= 1
        return self.left

@contextlib.contextmanager
def noted(name):
    trace.append(f"enter {name}")
    try: yield name
    finally: trace.append(f"exit {name}")

def decorated(function):
    @functools.wraps(function)
    def wrapper(*arguments): return function(*arguments) + 1
    return wrapper

cut = Cuts()
"""
_ITERABLES = (
    "range({n})",
    "[7, 8, 9][:{n}]",
    "reversed(range({n}))",
    "itertools.islice(itertools.count(5), {n})",
    "Counted({n})",
    "tqdm(range({n}), disable=True)",
    "map(abs, range({n}))",
)
_PAIRS = ("enumerate(range(3, 3 + {n}))", "zip(range({n}), Counted(5))", "dict(a=1, b=2).items()")


def _indented(lines):
    return [textwrap.indent(line, "    ") for line in lines]


class Program:
    """With `has_cleanup`, it has `with` and `finally` blocks that leave a trace."""

    def __init__(self, seed, has_cleanup):
        self._random = random.Random(seed)
        self._has_cleanup = has_cleanup
        self._count = 0
        self._definitions = []
        body = [*self._block(0, False, False), *self._loop(0, False), self._note()]
        start = ["trace, total = [], 0", "random.seed(1); torch.manual_seed(1)"]
        self.text = "\n".join([*start, *self._definitions, *body])

    def _name(self, stem):
        self._count += 1
        return f"{stem}{self._count}"

    def _note(self, *names):
        return f"trace.append(({self._name('')}, total, {', '.join(names)}))"

    def _block(self, depth, is_in_loop, is_in_function):
        kinds = ["note", "count", "draw"]
        if depth < 3:
            kinds += ["loop", "loop", "call", "if", "try", "with"]
        if is_in_loop:
            kinds += ["cut", "cut", "jump"]
        lines = []
        for _ in range(self._random.randint(1, 3)):
            lines += self._statement(self._random.choice(kinds), depth, is_in_loop, is_in_function)
        return lines

    def _statement(self, kind, depth, is_in_loop, is_in_function):
        def block():
            return _indented(self._block(depth + 1, is_in_loop, is_in_function))

        if kind == "loop":
            return self._loop(depth, is_in_function)
        if kind == "call":
            return self._call(depth)
        if kind == "if":
            return ["if total % 2:", *block(), "else:", *block()]
        if kind == "try":
            cleanup = self._note() if self._has_cleanup else "pass"
            return [
                "try:",
                *block(),
                "except ZeroDivisionError: pass",
                "else:",
                *block(),
                f"finally: {cleanup}",
            ]
        if kind == "with":
            context = f"noted({self._name('')})" if self._has_cleanup else "torch.no_grad()"
            return [f"with {context}:", *block()]
        if kind == "jump":
            jump = self._random.choice(["break", "continue", "continue", *["return total"] * is_in_function])
            return [f"if total % 3 == {self._random.randrange(3)}: {jump}"]
        draw = "trace.append((random.random(), torch.rand(()).item(), torch.is_grad_enabled()))"
        return {
            "note": [self._note()],
            "count": ["total += 1"],
            "draw": [draw],
            "cut": [self._note(), "cut()"],
        }[kind]

    def _loop(self, depth, is_in_function):
        name, n = self._name("i"), self._random.randint(1, 3)
        kind = self._random.randrange(4)
        if kind == 0:
            head = [f"{name} = 0", f"while {name} < {n}:", f"    {name} += 1"]
        elif kind == 1:
            head = [f"for {name}, other in {self._random.choice(_PAIRS).format(n=n)}:"]
        else:
            head = [f"for {name} in {self._random.choice(_ITERABLES).format(n=n)}:"]
        body = [self._note(name), "cut()", *self._block(depth + 1, True, is_in_function), "total += 1"]
        otherwise = ["else:", f"    {self._note()}"] if self._random.random() < 0.3 else []
        return [*head, *_indented(body), *otherwise]

    def _call(self, depth):
        name, kind = self._name("f"), self._random.randrange(5)
        body = [*self._block(depth + 1, False, True), *self._loop(depth + 1, True), "return total"]
        if kind == 0:
            self._definitions += [f"def {name}(_):", *_indented(["global total", *body])]
        elif kind == 1:
            self._definitions += ["@decorated", "@torch.no_grad()", f"def {name}(total):", *_indented(body)]
        elif kind == 2:
            inner = ["def inner():", *_indented(["nonlocal total", *body]), "result = inner()"]
            self._definitions += [f"def {name}(total):", *_indented([*inner, "return result + total"])]
        elif kind == 3:
            method = [
                "def run(self, total):",
                *_indented(["self.__own = total", *body[:-1], "return self.__own + total"]),
            ]
            self._definitions += [f"class C{name}:", *_indented(method), f"{name} = C{name}().run"]
        else:
            self._definitions += [f"def {name}(total):", *_indented(body)]
        return [self._random.choice([f"total = 1 + {name}(total) % 7", f"trace.append({name}(total))"])]
