import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import astfx


@pytest.fixture(autouse=True)
def no_disk_cache(monkeypatch):
    monkeypatch.setenv("ASTFX_CACHE_DIR", "")


@pytest.fixture
def load(tmp_path):
    """Write source, as text or bytes, to a new file and run it. Gives the resulting globals."""
    numbers = itertools.count()

    def load(source, /, **namespace):
        path = tmp_path / f"module{next(numbers)}.py"
        path.write_bytes(source if isinstance(source, bytes) else source.encode())
        namespace = {name: value for name, value in namespace.items() if not name.startswith("__")}
        namespace.update(__name__=path.stem, __file__=str(path))
        exec(compile(path.read_bytes(), str(path), "exec"), namespace)
        return namespace

    return load


@pytest.fixture
def python(tmp_path):
    """Run a new interpreter in the test's folder, and give its output."""

    def python(*arguments, **environment):
        environment = {**os.environ, "PYTHONPATH": str(Path(astfx.__file__).parents[1]), **environment}
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    return python
