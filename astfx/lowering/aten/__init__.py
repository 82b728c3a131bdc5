"""The back end for torch.export: a graph in normal form becomes ATen operators, `cond` and `while_loop`.

| Module | Job |
| --- | --- |
| `program` | calls torch.export on a graph in normal form |
| `entry` | the other way round: torch.export has called a traced graph |
| `recording` | runs the nodes on export's fake tensors, with the model's lines and modules |
| `assuming` | which of torch's assumptions about sizes become assertions |
| `control_flow`, `bodies` | branches and loops, and the graphs inside them |
| `indexing` | indices that are symbols |
| `repairs` | what later passes of torch's need of the finished graph |
| `known_results` | operators that are recorded without their fake kernels |
| `own_sizes` | keeps an arm's needs in that arm |
"""
