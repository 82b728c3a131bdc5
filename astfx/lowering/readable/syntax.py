"""Small questions about the statements of a draft."""

from __future__ import annotations

import ast
from collections.abc import Iterator


def blocks_of(statement: ast.stmt) -> list[list[ast.stmt]]:
    """The lists of statements directly inside this one, in the order of the text."""
    holders = [statement, *getattr(statement, "handlers", ())]
    return [block for holder in holders for field in ("body", "orelse") if (block := getattr(holder, field, None))]


def all_blocks(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """All the blocks inside a statement, innermost first, so the caller may edit each as it comes."""
    for block in blocks_of(statement):
        for inner in block:
            yield from all_blocks(inner)
        yield block


def names_in(*trees: ast.AST, context: type[ast.expr_context] = ast.Load) -> list[str]:
    """The names that are read, or with `ast.Store` assigned, each as often as it occurs."""
    nodes = (node for tree in trees for node in ast.walk(tree))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)]


def assigned_name(statement: ast.stmt) -> str | None:
    """The `a` of `a = ...`."""
    target = statement.targets[0] if isinstance(statement, ast.Assign) else None
    return target.id if isinstance(target, ast.Name) else None


def pairs_of(statement: ast.stmt) -> list[tuple[ast.Name, ast.expr]]:
    """Each variable of `a = x` or `a, b = x, y`, with its value. Any other statement has none."""
    match statement:
        case ast.Assign([ast.Name() as target], value):
            return [(target, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            return [(target, value) for target, value in zip(targets, values) if isinstance(target, ast.Name)]
    return []


def assignment(pairs: list[tuple[ast.Name, ast.expr]], like: ast.stmt) -> ast.Assign:
    """The inverse of `pairs_of`. It takes the position of `like`, which says what node it comes from."""
    targets, values = zip(*pairs)
    if len(pairs) == 1:
        return ast.copy_location(ast.Assign([targets[0]], values[0]), like)
    return ast.copy_location(ast.Assign([ast.Tuple([*targets], ast.Store())], ast.Tuple([*values], ast.Load())), like)
