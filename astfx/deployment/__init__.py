"""`export` and `export_onnx`: a model in one call as a program or a file that needs neither astfx nor its code."""
