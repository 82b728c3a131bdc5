"""Expands the grammar into the source of a module that defines `build()`, from a seed."""

from __future__ import annotations

import itertools
import random
import re
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tests.programs import grammar

PLAIN_SIGNATURE = "x, y, n, flag, mask, log"
TYPED_SIGNATURE = "x: torch.Tensor, y: torch.Tensor, n: int, flag: bool, mask: torch.Tensor | None, log: list"
DEEPEST_BLOCK = 3


@dataclass(frozen=True)
class Scope:
    """What the code at one place may use. A kind of variable that is present also counts as a feature."""

    features: frozenset[str]
    readable: tuple[tuple[str, str], ...]  # pairs of kind and name
    writable: tuple[tuple[str, str], ...]
    returned: str = "<Result>"
    depth: int = 0

    def allows(self, needs: str) -> bool:
        return all(need in self.features or any(need == kind for kind, _ in self.readable) for need in needs.split())

    def seeing(self, kind: str, name: str) -> Scope:
        return replace(self, readable=(*self.readable, (kind, name)))

    def having(self, *features: str, without: Collection[str] = ()) -> Scope:
        return replace(self, features=self.features.union(features).difference(without))


def features_up_to(level: int) -> list[str]:
    return [feature for features in grammar.LEVELS[:level] for feature in features]


def generate(seed: int, features: Sequence[str] | None = None) -> str:
    """A program that uses some of these features: leaving the others out lets rare pairs meet more often."""
    generator = _Generator(seed)
    offered = features_up_to(len(grammar.LEVELS)) if features is None else features
    share = generator.random.choice((0.4, 0.7, 1.0))
    return generator.program(frozenset(name for name in offered if generator.random.random() < share))


def _variables(**kinds: str) -> tuple[tuple[str, str], ...]:
    return tuple((kind, name) for kind, names in kinds.items() for name in names.split())


def _indented(lines: list[str], margin: str = "    ") -> list[str]:
    return [margin + line for line in lines]


class _Generator:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.numbers = itertools.count(1)
        self.budget = 0

    def program(self, features: frozenset[str]) -> str:
        own = _variables(tensor="a b", int="i j", bool="ok")
        scope, parts = Scope(features, own, own), [grammar.PRELUDE]
        for kind in ("helper", "generator"):
            if f"{kind}s" in features:
                parts.append("\n".join(self.callee(kind, scope)) + "\n")
                scope = scope.seeing(kind, kind)

        is_module = self.random.random() < 0.75
        scope = scope.having("arguments", *["self"] * is_module)
        scope = replace(scope, readable=scope.readable + _variables(tensor="x y", int="n", bool="flag"))
        signature = self.random.choice((PLAIN_SIGNATURE, TYPED_SIGNATURE))
        self.budget = self.random.randint(4, 16)
        body = ["a = x * 2", "b = y - 1", "i = 1", "j = n", "ok = False", *self.setup(scope)]
        body += self.statements(scope, self.random.randint(2, 5))
        results = ["a, b, i, j, ok", *(line.split()[0] for line in self.setup(scope))]
        body.append(f"return {', '.join(results)}")
        if is_module:
            members = [*grammar.CONSTRUCTOR.splitlines(), "", f"def forward(self, {signature}):", *_indented(body)]
            parts.append("class Program(nn.Module):\n" + textwrap.indent("\n".join(members), "    ") + "\n")
        else:
            parts.append("\n".join([f"def program({signature}):", *_indented(body)]) + "\n")
        parts.append(
            f"def build():\n    global TALLY\n    TALLY = 0\n    return {'Program()' if is_module else 'program'}\n"
        )
        return "\n\n".join(parts)

    def setup(self, scope: Scope) -> list[str]:
        return [line for feature, line in grammar.SETUP if feature in scope.features]

    def callee(self, kind: str, scope: Scope) -> list[str]:
        scope = replace(scope, returned="<Tensor>", depth=1)
        last = "return <Tensor>"
        if kind == "generator":
            # What an abandoned generator leaves open would depend on when it is collected.
            scope, last = replace(scope.having("yield", without=("contexts", "finally")), returned=""), "yield <Tensor>"
        self.budget = 4
        body = ["i = 0", "ok = True", *self.setup(scope), *self.statements(scope, 2), self.expand(last, scope, 1)]
        return [f"def {kind}(a, b, j):", *_indented(body)]

    def closure(self, name: str, scope: Scope) -> list[str]:
        rebound = ["a", "i", "ok", *(line.split()[0] for line in self.setup(scope))]
        inner = scope.having(without=("in_loop", "in_handler", "yield", "closures")).seeing("tensor", "v0")
        writable = _variables(tensor="a v0", int="i", bool="ok")
        inner = replace(inner, writable=writable, returned="<Tensor>", depth=scope.depth + 1)
        body = [f"nonlocal {', '.join(rebound)}", *self.statements(inner, 2), self.expand("return <Tensor>", inner, 1)]
        return [f"def {name}(v0):", *_indented(body)]

    def statements(self, scope: Scope, count: int) -> list[str]:
        lines = []
        for _ in range(count):
            self.budget -= 1
            may_nest = self.budget > 0 and scope.depth < DEEPEST_BLOCK
            if may_nest and "closures" in scope.features and self.random.random() < 0.15:
                name = f"inner{next(self.numbers)}"
                lines += self.closure(name, scope)
                scope = scope.seeing("closure", name)
                lines += self.statement(f"<tensor=> = {name}(<Tensor>)", scope)
            nests = may_nest and self.random.random() < 0.6 - 0.12 * scope.depth
            template = nests and self.pick(grammar.COMPOUNDS, scope) or self.pick(grammar.STATEMENTS, scope)
            lines += self.statement(template, scope)
        return lines

    def statement(self, template: str, scope: Scope) -> list[str]:
        """`#` is a number of this statement's own, and `<else>` is a loop's else clause or nothing."""
        template = template.replace("#", str(next(self.numbers)))
        template = template.replace("<else>", "else:\n    ... ?" if self.random.random() < 0.25 else "")
        lines = []
        for line in template.splitlines():
            margin, dots, marks = line.partition("...")
            if dots:
                lines += _indented(self.block(marks.split(), scope), margin)
            else:
                lines.append(self.expand(line, scope, self.random.choice((0, 1, 1, 2))).rstrip())
        return lines

    def block(self, marks: list[str], scope: Scope) -> list[str]:
        scope = replace(scope, depth=scope.depth + 1)
        for mark in marks:
            if mark.startswith("+"):
                scope = scope.seeing(*mark[1:].split(":"))
            elif mark in ("loop", "handler"):
                scope = scope.having(f"in_{mark}")
        lines = self.statements(scope, self.random.randint(1, 3) if self.budget > 0 else 1)
        if "risky" in marks:
            risks = [row for row in grammar.STATEMENTS if {"raise", "errors"}.intersection(row[0].split())]
            lines += self.statement(self.pick(risks, scope.having("raise", "errors")), scope)
            lines += self.statements(scope, self.random.randint(0, 1))
        if "?" in marks and self.random.random() < 0.3 and (ending := self.pick(grammar.ENDINGS, scope)):
            lines += self.statement(ending, scope)
        return lines

    def pick(self, rows: Sequence[tuple[str, str]], scope: Scope) -> str:
        allowed = [template for needs, template in rows if scope.allows(needs)]
        return self.random.choice(allowed) if allowed else ""

    def expand(self, template: str, scope: Scope, depth: int) -> str:
        def expansion(match: re.Match[str]) -> str:
            name, is_target = match.groups()
            if name == "returned":
                return self.expand(scope.returned, scope, 1)
            if name.islower():
                variables = scope.writable if is_target else scope.readable
                return self.random.choice([variable for kind, variable in variables if kind == name])
            if depth > 0 and name in grammar.EXPRESSIONS and self.random.random() < 0.8:
                return self.expand(self.pick(grammar.EXPRESSIONS[name], scope), scope, depth - 1)
            return self.expand(self.random.choice(grammar.LEAVES[name]), scope, 0)

        return re.sub(r"<([A-Za-z]+)(=?)>", expansion, template)
