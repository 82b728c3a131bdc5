"""Specializes a traced graph: runs all its Python ahead of time, and keeps only the work on tensors and numbers.

This is partial evaluation. Lists, dicts, objects and the model's attributes live in a heap that exists only now, so
they leave no nodes. Sizes are the symbols of `analysis.shapes`, and a test that they decide leaves no branch.

| Module | Job |
| --- | --- |
| `values`, `builder`, `node_effects`, `trials` | what a node holds; adding nodes, and what is known of them |
| `merging`, `branches`, `loops` | regions, and one value for what several paths leave |
| `bounds`, `capacities` | how long a loop can run, and how large its tensors can get |
| `rows`, `columns` | lists whose length depends on the input, as tensors |
| `evaluation`, `calls`, `rules` | the walk over a graph, and the choice of a rule for each call |
| `scalars`, `sequences`, `reductions`, `containers`, `objects`, `assertions` | the rules for Python's functions |
| `operations`, `tensor_data`, `tensor_lists` | the rules for torch's |
| `arrays`, `packing` | NumPy on what depends on the input; packed sequences |
| `folding`, `opaque` | values that are the same on every call; Python that the tracer did not enter |
| `state`, `result` | what one call leaves for the next, and what it returns |
| `plan` | what to do differently after a refusal |
"""
