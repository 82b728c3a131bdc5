"""Specializes a traced graph: runs all its Python ahead of time, and keeps only the work on tensors and numbers.

This is partial evaluation. Lists, dicts, objects and the model's attributes live in a heap that exists only now, so
they leave no nodes. Sizes are the symbols of `analysis.shapes`, and a test that they decide leaves no branch.

| Module | Job |
| --- | --- |
| `values`, `builder`, `node_effects` | what a node holds; adding nodes, and what is known on the current path |
| `merging`, `branches`, `loops`, `bounds` | regions: one value for several paths, and how long a loop can run |
| `rows` | lists whose length depends on the input, as tensors |
| `evaluation`, `calls` | the walk over a graph, and the choice of a rule for each call |
| `scalars`, `sequences`, `containers`, `objects`, `operations`, `assertions` | the rules, by what they work on |
| `folding`, `opaque` | values that are the same on every call; Python that the tracer did not enter |
| `state` | what one call leaves for the next |
| `plan` | what to do differently after a refusal |
"""
