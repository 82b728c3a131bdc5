"""The back end for `torch.compile(fullgraph=True)` and `torch.export(strict=True)`, in which Dynamo reads the code.

Dynamo cannot follow a test on a tensor's value. It is given the graph in normal form instead, with `torch.cond` and
`torch.while_loop` for its regions. The layers and weights are arguments of that graph, so Dynamo guards the real ones.

| Module | Job |
| --- | --- |
| `entry` | what a traced graph does when Dynamo calls it |
| `converting` | makes the graph that Dynamo reads, while Dynamo waits |
| `operators` | what that graph calls in place of regions and checks |
"""
