import ast

import pytest
from hypothesis import HealthCheck, given, settings, strategies

from tests.programs import grammar, harness, modes
from tests.programs.generator import features_up_to, generate
from tests.programs.shrinking import shrink, shrink_failure

SLICE = [(level, seed) for level in range(1, len(grammar.LEVELS) + 1) for seed in range(10 * level, 10 * level + 8)]


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("ASTFX_CACHE_DIR", "")


@pytest.mark.parametrize(("level", "seed"), SLICE)
def test_every_mode_agrees_with_eager_or_refuses(level, seed):
    outcomes = harness.check(generate(seed, features_up_to(level)), seed)
    failures = [outcome[:3] for outcome in outcomes if outcome.verdict in harness.FAILURES]
    assert not failures, f"to shrink it: python -m tests.programs --level {level} --seed {seed} --count 1"
    if level <= 2:
        assert "refused" not in {outcome.verdict for outcome in outcomes}


@settings(max_examples=12, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(seed=strategies.integers(0, 10**6), level=strategies.integers(1, 4))
def test_traced_programs_agree_with_eager_for_any_seed(seed, level):
    outcomes = harness.check(generate(seed, features_up_to(level)), seed, ["rewritten", "blind", "example"])
    assert not [outcome[:3] for outcome in outcomes if outcome.verdict in harness.FAILURES]


@pytest.mark.parametrize(("mode", "seed"), [("export", 20), ("export", 31), ("torch-export", 22)])
def test_an_exported_program_agrees_with_eager(mode, seed):
    (outcome,) = harness.check(generate(seed, features_up_to(2)), seed, [mode])
    assert outcome.verdict == "agrees", outcome.detail


def test_a_seed_always_gives_the_same_program():
    assert generate(3) == generate(3) != generate(4)


def test_programs_cover_the_syntax():
    used = {type(node).__name__ for seed in range(100) for node in ast.walk(ast.parse(generate(seed)))}
    expected = "If Match For While Break Continue Try Raise Assert With ListComp DictComp GeneratorExp IfExp NamedExpr"
    assert {*expected.split(), "Lambda", "Nonlocal", "YieldFrom", "BoolOp", "Starred"} <= used
    assert {"Delete", "AnnAssign", "Set", "JoinedStr", "MatchStar", "MatchMapping", "MatchClass", "MatchOr"} <= used


def program(*lines):
    body = "".join(f"    {line}\n" for line in lines)
    return f"import torch\ndef program(x, y, n, flag, mask, log):\n{body}def build():\n    return program\n"


def add_faulty_mode(monkeypatch, old, new):
    def faulty(subject):
        function = subject.cleanup.enter_context(modes.loaded(subject.source.replace(old, new))).build()
        return modes.Prepared(function, function)

    monkeypatch.setitem(modes.MODES, "faulty", faulty)


@pytest.mark.parametrize(
    ("right", "wrong", "noticed"),
    [
        ("return x + 1", "return x + 2", "result"),
        ("return (x,)", "return [x]", "type of result"),
        ("return x", "return x.clone()", "first alias of result"),
        ("x.add_(1)", "x.add(1)", "arguments[0]"),
        ("log.append(n)", "pass", "keys of arguments[5]"),
        ("torch.rand(1)", "pass", "draws"),
        ("print(n)", "pass", "printed"),
        ("raise KeyError", "raise ValueError", "expected KeyError"),
    ],
)
def test_the_harness_notices(monkeypatch, right, wrong, noticed):
    add_faulty_mode(monkeypatch, right, wrong)
    (outcome,) = harness.check(program(right), 0, ["faulty"])
    assert outcome.verdict == "mismatch" and noticed in outcome.detail


def test_a_failure_shrinks_to_its_cause(monkeypatch):
    add_faulty_mode(monkeypatch, "mul_", "add_")
    source = program("a = x + 1", "for k in range(2):", "    a = a.sin()", "    y.mul_(n + 3)", "return a")
    (outcome,) = harness.check(source, 0, ["faulty"])
    body = ast.parse(shrink_failure(source, 0, outcome)).body[0].body
    assert [ast.unparse(statement) for statement in body] == ["y.mul_(n)"]


def test_shrinking_keeps_what_ends_a_loop():
    source = program("turn1 = 0", "while turn1 < 3 and n:", "    turn1 += 1", "    x = x + 1")
    small = shrink(source, lambda candidate: "while" in candidate)
    assert "turn1 < 3" in small and "turn1 += 1" in small and "x + 1" not in small
