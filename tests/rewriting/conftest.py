import itertools

import pytest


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
