"""Runs the Python blocks of the README and of each page of the docs, and the demo."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def script_of(text):
    """The blocks in order, each on the lines that it has in the page, so that a traceback names those."""
    script = ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    return script


def test_blocks_keep_their_lines():
    assert script_of("a\n```python\nx\n```\n```sh\ny\n```\n```python\nz\n```\n") == "\n\nx\n\n\n\n\n\nz\n"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))], ids=lambda page: page.name
)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem.replace('-', '_')}_page.py"  # a real file, since the tracer reads source
    script.write_text(script_of(page.read_text(encoding="utf-8")), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    try:
        defined = runpy.run_path(str(script), run_name=script.stem)
    except ModuleNotFoundError as error:
        if error.name not in ("torchvision", "timm", "transformers", "diffusers", "onnx", "onnxruntime", "onnxscript"):
            raise
        pytest.skip(f"the rest of the page needs {error.name}")
    assert any(not name.startswith("__") for name in defined)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_demo(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "torch.fx fails" in printed and printed.count("agrees with eager") == 2
