"""Traces a model on which torch.fx fails, prints the graph, and holds both arms of its branch against eager."""

import torch
from torch import nn

import astfx


class Router(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.positive = nn.Linear(4, 4)
        self.negative = nn.Linear(4, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.sum() > 0:
            y = self.positive(x).relu()
        else:
            y = self.negative(x).tanh()
        return y.reshape(torch.Size([x.size(0), 2, 2]))


def main() -> None:
    torch.manual_seed(0)
    model = Router()
    try:
        torch.fx.symbolic_trace(model)
    except torch.fx.proxy.TraceError as error:
        print(f"torch.fx fails: {error}\n")

    traced = astfx.symbolic_trace(model)
    print("astfx gives this graph:\n")
    traced.graph.print_tabular()
    print("\nAs Python, with the arms of the branch:\n")
    print(astfx.to_source(traced))

    for arm, x in (("x.sum() > 0", torch.ones(2, 4)), ("x.sum() <= 0", -torch.ones(5, 4))):
        expected, result = model(x), traced(x)
        torch.testing.assert_close(result, expected)
        print(f"{arm:13} agrees with eager, largest difference {(result - expected).abs().max().item():g}")


if __name__ == "__main__":
    main()
