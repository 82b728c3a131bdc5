"""The record of how the release, astfx 0.1.0, made the files in `fixtures` from the two `.source` files there.

Those files stand for what users have stored, so they are never regenerated or edited. If a test of one fails, astfx
has broken its users, and astfx is what must change. A later release adds files of its own beside them.

It was run with Python 3.11 and torch 2.14, in an empty folder, with the release on the path:

    python make_fixtures.py
"""

import pickle
import shutil
import subprocess
import sys
import types
from pathlib import Path

import torch

import astfx

FIXTURES = Path(__file__).with_name("fixtures")
EXAMPLE = torch.ones(2, 4)


def load_models():
    """Graphs and errors hold file names, so the models are compiled under a relative one."""
    path = Path(shutil.copy(FIXTURES / "stored_models.source", "stored_models.py"))
    module = sys.modules["stored_models"] = types.ModuleType("stored_models")
    module.__file__ = str(path)
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


def store(name, data):
    with open(FIXTURES / name, "xb") as file:  # The mode refuses to replace a file.
        file.write(data.encode() if isinstance(data, str) else data)


def save(name, value):
    torch.save(value, name)
    store(name, Path(name).read_bytes())


def main():
    models = load_models()
    # This function of torch's shows in the stack traces of some nodes, and its path is that of the installation.
    torch.fx.node.map_arg.__code__ = torch.fx.node.map_arg.__code__.replace(co_filename="torch/fx/node.py")

    def traced(name, **options):
        return astfx.symbolic_trace(models.built(getattr(models, name)), **options)

    for name in ("Control", "Transforms", "Modes", "State", "Checks", "Raising", "Objects", "Choices", "Opaque"):
        save(f"{name}.pt", traced(name))
        store(f"{name}.to_source", astfx.to_source(traced(name)))
    store("Arguments.pickle", pickle.dumps(traced("Arguments", example_args=(EXAMPLE, [1], [], True))))
    store("Specialized.pickle", pickle.dumps(traced("Specialized", example_args=(EXAMPLE,), control_flow="specialize")))
    save("split.pt", astfx.split_at_modules(traced("State"), ["second"]))

    model, leaf = models.with_a_local_function()
    store("local_function.to_source", astfx.to_source(astfx.symbolic_trace(model, leaf_functions=[leaf])))

    for name in ("Control", "State"):
        traced(name).to_folder(name, name)
        (FIXTURES / f"{name}.to_folder").mkdir()
        for path in Path(name).iterdir():
            store(f"{name}.to_folder/{path.name}.stored", path.read_bytes())

    shutil.copy(FIXTURES / "rewritten.source", "model.py")
    subprocess.run([sys.executable, "-m", "astfx", "rewrite", "model.py", "--in-place"], check=True)
    store("rewritten.stored", Path("model.py").read_bytes())

    options = {"example_args": (EXAMPLE,), "control_flow": "specialize", "training": "both", "max_nodes": 50}
    tracer = astfx.Tracer(leaf_modules=[models.Control], **options)
    store("tracer.pickle", pickle.dumps(tracer))
    tracer.trace(models.Specialized())
    store("used_tracer.pickle", pickle.dumps(tracer))

    decorated = astfx.trace(models.built(models.Control), strict=True)
    decorated(EXAMPLE)
    store("decorated.pickle", pickle.dumps(decorated))

    try:
        astfx.symbolic_trace(models.refused)
    except astfx.TraceError as error:
        store("error.pickle", pickle.dumps(error))


if __name__ == "__main__":
    main()
