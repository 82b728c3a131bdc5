"""Holds the ONNX model of one call, run in onnxruntime, against eager mode."""

from __future__ import annotations

from torch import Tensor

import astfx
from astfx.passes import LoweringError
from astfx.verification.values import Criteria, difference
from benchmarks.isolation import describe
from benchmarks.operators.cases import Case, Shown
from benchmarks.operators.judge import Finding, Run, runs_on
from benchmarks.operators.onnx_inputs import inputs_for
from benchmarks.operators.outcomes import Verdict
from benchmarks.operators.probes import apply
from benchmarks.tracers import session_of

_CRITERIA = Criteria(results_only=True, exported=True)


def eager_runs(case: Case) -> list[Run]:
    example, *others = inputs_for(case)
    return [] if example is None else runs_on(case, example, [each for each in others if each is not None])


def judge(case: Case) -> dict[str, Finding]:
    """One finding, under the dtype of the call's first tensor."""
    runs = eager_runs(case)
    dtype = str(case.tensors[0].dtype).removeprefix("torch.") if case.tensors else "no tensor"
    return {dtype: _hold(case, runs)} if runs else {}


def _hold(case: Case, runs: list[Run]) -> Finding:
    from astfx.deployment.onnx_program import runner  # It needs the `onnx` extra.

    def function(*tensors: Tensor) -> object:
        return apply(case, tensors)

    try:
        program = astfx.export_onnx(function, tuple(each.clone() for each in runs[0].tensors), check=False)
    except (LoweringError, astfx.TraceError) as error:
        return Verdict.NOT_LOWERED, describe(error, 500)
    except Exception as error:
        return Verdict.BUG, describe(error, 300)
    try:
        run = runner(session_of(program), program)
    except Exception as error:
        return Verdict.NO_KERNEL if "NOT_IMPLEMENTED" in str(error) else Verdict.REFUSES, describe(error, 400)
    finding = Verdict.AGREES, ""
    for each in runs:
        where = "on the example" if each is runs[0] else f"on {', '.join(map(repr, map(Shown, each.tensors)))}"
        try:
            found, _ = run(each.tensors, {}, ())
        except Exception as error:
            if each is runs[0]:
                return Verdict.REFUSES, describe(error, 400)
            finding = Verdict.GUARDED, f"{where}: {describe(error, 300)}"
            continue
        if detail := difference(found, each.result, _CRITERIA):
            return Verdict.WRONG, f"{where}: {detail}"
    return finding
