"""Text and bytes that are made from sizes and values."""

import io
import json
import re
import sys

from tests.capture.comparing import Cases, agree

case = Cases()


@case
def text_tools(x):
    buffer = io.StringIO()
    buffer.write("a")
    if x.sum() > 0:
        buffer.write("b")
    return buffer.getvalue()


@case
def serializing_sizes(x):
    return json.dumps({"shape": list(x.shape)}), re.sub(r"\d", "#", str(x.shape)), str([len(x)]), bin(len(x))


@case
def writes_to_stdout(x):
    sys.stdout.write("called\n")
    return x


@case
def bytes_and_arrays(x):
    data = bytearray(2)
    if x.sum() > 0:
        data[0] = 1
    return bytes(data)


@case
def text_in_column_zero(x):
    def inner():
        return """a
b
        c"""

    return x * len(inner()), inner()


@case.each
def test_graph_agrees_with_eager(model, calls, options):
    agree(model, *calls, **options)
