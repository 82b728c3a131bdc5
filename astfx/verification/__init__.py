"""The one comparison with the eager model.

| Module | Job |
| --- | --- |
| `values`, `observation` | what can be seen of a value and of a call, and how two of them differ |
| `sandbox`, `snapshot`, `process`, `safety` | making calls without a trace of them left behind |
| `calls`, `variations` | the calls that were asked for, and those that are made up |
| `comparison`, `locating`, `report` | any callable against the model, and where the two part |
| `graphs` | `verify`, which also looks inside a graph |
| `exports` | the comparison for a model that has left Python |
"""
