"""Random control flow, rewritten both ways, against the original. ASTFX_TEST_PROGRAMS sets how many programs."""

import os
import random

import pytest

from astfx.rewriting import rewrite, rewritten

PROGRAMS = int(os.environ.get("ASTFX_TEST_PROGRAMS", "50"))
BATCHES = 5


class Writer:
    """Writes `f(log, manager, a, b, c)`. Every `log` call has its own label, so the events give the path taken."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.labels = 0

    def program(self):
        return "\n".join(["def f(log, manager, a, b, c):", *self.block(3, False), "    return a, b, c", ""])

    def expression(self, depth=2, walrus=True):
        if depth == 0 or self.random.random() < 0.25:
            self.labels += 1
            return f"log({self.labels}, {self.random.choice('aabbcc012')})"
        forms = [
            *["({0} + {1}) % 3", "({0} and {1})", "({0} or {1} or {2})", "({0} if {1} else {2})", "(not {0})"],
            *["({0} < {1} <= {2})", "({0} == {1})", "(2 // {0})", "[{0}, 1][{1}]", "(lambda k={0}: k and {1})()"],
            *["sum([k + {0} for k in range({1}) if {2}])", "any(k == {0} for k in ({1}, {2}))"],
        ]
        if walrus and self.random.random() < 0.1:
            return f"({self.random.choice('abc')} := {self.expression(depth - 1)})"
        form = self.random.choice(forms)
        walrus = walrus and "for" not in form and "lambda" not in form
        return form.format(*(self.expression(depth - 1, walrus) for _ in range(3)))

    def block(self, depth, in_loop, tries=0):
        statements = [self.statement(depth, in_loop, tries) for _ in range(self.random.randint(1, 3))]
        return ["    " + line for statement in statements for line in statement]

    def statement(self, depth, in_loop, tries):
        choose, value, name = self.random.choice, self.expression, self.random.choice("abc")
        if depth == 0 or self.random.random() < 0.35:
            simple = [f"{name} = {value()}"] * 4 + [f"{name} += {value(1)}", f"a, b = {value(1)}, a", value()]
            exits = [f"return {value()}", f"raise KeyError({value(1)})", f"assert {value()}, {value(1)}"]
            return [choose(simple * 2 + exits + ["break", "continue"] * 3 * in_loop)]

        def clause(header, loop=in_loop, chance=1.0, tries=tries):
            return [f"{header}:", *self.block(depth - 1, loop, tries)] if self.random.random() < chance else []

        kind = choose(["if", "if", "for", "while", "with", "match"] + ["try"] * 2 * (tries < 2))
        if kind == "if":
            return clause(f"if {value()}") + clause(f"elif {value()}", chance=0.4) + clause("else", chance=0.5)
        if kind == "for":
            return clause(f"for {name} in range({value(1)} % 4)", loop=True) + clause("else", chance=0.3)
        if kind == "while":
            return clause(f"while log.has_room() and {value()}", loop=True) + clause("else", chance=0.3)
        if kind == "with":
            return clause(f"with manager({value(1)}, {value(0)}) as {name}")
        if kind == "match":
            cases = clause("case 0, 0 | 1") + clause(f"case {name}, 1 if {value(1)}") + clause("case _", chance=0.5)
            return [f"match {value(1)}, {value(0)}:", *("    " + line for line in cases)]
        handler = clause(
            choose(["except KeyError", "except Exception as error", "except"]), chance=0.7, tries=tries + 1
        )
        otherwise = clause("else", chance=0.4 if handler else 0, tries=tries + 1)
        final = clause("finally", chance=0.4 if handler else 1, tries=tries + 1)
        return clause("try", tries=tries + 1) + handler + otherwise + final


class Log(list):
    def __call__(self, label, value):
        self.append((label, value))
        return value

    def has_room(self):
        self.append("round")
        return len(self) < 60


def outcome(function, arguments):
    log = Log()

    class Manager:
        def __init__(self, suppress, mode):
            self.suppress, self.mode = suppress, mode

        def __enter__(self):
            return log("enter", self.mode)

        def __exit__(self, kind, error, traceback):
            if log(("exit", kind), self.mode) == 2:
                raise IndexError("exit")
            return self.suppress

    try:
        return log, function(log, Manager, *arguments)
    except Exception as error:
        return log, type(error), str(error)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs(batch, load):
    for seed in range(batch, PROGRAMS, BATCHES):
        source = Writer(seed).program()
        original = load(source)["f"]
        forms = rewritten(original), load(rewrite(source))["f"]
        for arguments in [(0, 0, 0), (1, 1, 1), (0, 1, 2), (2, 0, 1), (1, 2, 0), (1, 0, 1)]:
            expected = outcome(original, arguments)
            for form in forms:
                assert outcome(form, arguments) == expected, f"seed {seed}, {arguments}:\n{source}"
