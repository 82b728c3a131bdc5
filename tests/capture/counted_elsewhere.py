"""Helpers that untraced code calls, in a module of their own."""

CALLS = 0


def bump(owner):
    owner.count += 1


def count_call():
    global CALLS
    CALLS += 1
