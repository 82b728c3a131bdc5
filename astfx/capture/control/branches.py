"""One `if` statement, with its `elif` and `else` arms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from astfx.capture.basics.journal import Flag
from astfx.capture.basics.limits import is_models_own
from astfx.capture.control import forks
from astfx.capture.control.forks import Fork
from astfx.capture.control.scopes import MOST_DEFERRED, Construct, Scope


class Branch(Construct):
    """Each staged test opens a fork in the second arm of the one before.

    A long chain would nest too deeply, so every few tests the forks are joined, and the chain goes on under a branch on
    whether an arm was taken.
    """

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._forks: list[Fork] = []
        self._undecided = Flag(True, "undecided", scope.trace.journal.clock)
        self._is_decided = False  # a plain test has chosen an arm
        self._in_staged_arm = False
        self._error: BaseException | None = None

    def test(self, test: Any) -> bool:
        scope = self._scope
        holds = test if type(test) is bool else forks.truth(scope.trace, test)
        if type(holds) is bool:
            self._is_decided = holds
        else:
            self._forks.append(scope.fork(holds))
            self._forks[-1].enter(1)
            self.is_staged = self._in_staged_arm = True
        if holds is not False and self._forks:
            scope.set(self._undecided, False)
        return holds is not False

    def takes(self, error: BaseException) -> bool:
        if self._forks:
            self._error = self._scope.join_deferred(error)
            self._scope.set(self._scope.running, False)
        return bool(self._forks)

    def _next_arm(self) -> None:
        if self._in_staged_arm:
            self._forks[-1].leave(self._scope.join_deferred(self._error))
            self._forks[-1].enter(0)
            self._in_staged_arm, self._error = False, None

    def elif_(self, test: Callable[[], Any]) -> bool:
        if self._is_decided:
            return False
        self._next_arm()
        if len(self._forks) > MOST_DEFERRED:
            self._join(defer=False)
            self._forks = [] if self._undecided.value is True else [self._scope.fork_on(self._undecided)]
            self.is_staged = bool(self._forks)
        try:
            return self.test(test())
        except BaseException as error:
            if not is_models_own(error) or not self.takes(error):
                raise
            self._is_decided = True
            return False

    def else_(self) -> bool:
        if self._is_decided:
            return False
        self._next_arm()
        return self.test(True)

    def end(self) -> None:
        scope = self._scope
        if not self._forks:
            scope.close(self)
            return
        self._next_arm()
        self._error = scope.join_deferred(self._error)
        scope.open.pop()
        self._join(defer=True)

    def _join(self, defer: bool) -> None:
        scope, error = self._scope, self._error
        while self._forks:
            fork = self._forks.pop()
            fork.leave(error)
            going_on = [arm for arm in fork.arms if arm.error is None and arm.value_in(scope.running) is not False]
            if defer and len(going_on) == 1 and all(arm.error is None for arm in fork.arms) and not self._forks:
                fork.enter(going_on[0].index)
                scope.open.append(fork)
                return
            error = fork.try_join()
        if error is not None:
            raise error
