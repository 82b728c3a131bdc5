"""docs/reading.md shows what astfx writes today. To renew it: python -m tests.test_reading_page"""

import re
import runpy
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from astfx.passes.drawing import draw
from tests.test_docs import ROOT, script_of

PAGE, PICTURE = ROOT / "docs" / "reading.md", ROOT / "docs" / "decoder.svg"
SOURCE = re.compile(r"(?<=^```py\n).*?(?=^```$)", re.DOTALL | re.MULTILINE)


def run_page(folder):
    script = Path(folder, "model.py")
    script.write_text(script_of(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    return runpy.run_path(str(script), run_name="reading_page")


def test_the_source_and_the_picture_are_current(tmp_path):
    made = run_page(tmp_path)
    assert SOURCE.search(PAGE.read_text(encoding="utf-8"))[0] == made["source"]
    # The layout depends on the version of Graphviz, so only the labels are compared.
    labels = [line for label in re.findall(r'label="(.*?)"', made["picture"]) for line in label.split("\\n")]
    shown = [text.text for text in ElementTree.parse(PICTURE).iter("{http://www.w3.org/2000/svg}text")]
    assert Counter(map(str.strip, shown)) == Counter(map(str.strip, labels))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        made = run_page(folder)
        PAGE.write_text(SOURCE.sub(lambda _: made["source"], PAGE.read_text(encoding="utf-8")), encoding="utf-8")
        draw(made["gm"], PICTURE)
