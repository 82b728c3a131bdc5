"""One `if` statement, with its `elif` and `else` arms."""

from __future__ import annotations

from collections.abc import Callable

from astfx.capture.interpreter.control import forks
from astfx.capture.interpreter.control.activations import MOST_DEFERRED, Activation, Construct
from astfx.capture.interpreter.control.forks import Fork
from astfx.capture.state.blame import is_models_own
from astfx.capture.state.journal import Flag
from astfx.value import Value


class Branch(Construct):
    """Each staged test opens a fork in the second arm of the one before.

    A long chain would nest too deeply, so every few tests the forks are joined, and the chain goes on under a branch on
    whether an arm was taken.
    """

    def __init__(self, activation: Activation) -> None:
        self._activation = activation
        self._forks: list[Fork] = []
        self._undecided = Flag(True, "undecided", activation.trace.journal.clock)
        self._is_decided = False  # a plain test has chosen an arm
        self._in_staged_arm = False
        self._error: BaseException | None = None

    def test(self, test: Value) -> bool:
        """Start the arm that has this test, and say whether to run its statements."""
        activation = self._activation
        holds = test if type(test) is bool else forks.truth(activation.trace, test)
        if type(holds) is bool:
            self._is_decided = holds
        else:
            self._forks.append(activation.fork(holds))
            self._forks[-1].enter(1)
            self.is_staged = self._in_staged_arm = True
        if holds is not False and self._forks:
            activation.set(self._undecided, False)
        return holds is not False

    def takes(self, error: BaseException) -> bool:
        if self._forks:
            self._error = self._activation.join_deferred(error)
            self._activation.set(self._activation.running, False)
        return bool(self._forks)

    def _next_arm(self) -> None:
        if self._in_staged_arm:
            self._forks[-1].leave(self._activation.join_deferred(self._error))
            self._forks[-1].enter(0)
            self._in_staged_arm, self._error = False, None

    def elif_(self, test: Callable[[], Value]) -> bool:
        if self._is_decided:
            return False
        self._next_arm()
        if len(self._forks) > MOST_DEFERRED:
            self._join(defer=False)
            self._forks = [] if self._undecided.value is True else [self._activation.fork_on(self._undecided)]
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
        activation, self._undecided.is_retired = self._activation, True
        if not self._forks:
            activation.close(self)
            return
        self._next_arm()
        self._error = activation.join_deferred(self._error)
        activation.open.pop()
        self._join(defer=True)

    def _join(self, defer: bool) -> None:
        """Join the forks from the inside out. With `defer`, the last stays open if only one of its arms goes on."""
        activation, error = self._activation, self._error
        while self._forks:
            fork = self._forks.pop()
            fork.leave(error)
            going_on = [arm for arm in fork.arms if arm.error is None and arm.value_in(activation.running) is not False]
            if defer and len(going_on) == 1 and all(arm.error is None for arm in fork.arms) and not self._forks:
                fork.enter(going_on[0].index)
                activation.open.append(fork)
                return
            error = fork.try_join()
        if error is not None:
            raise error
