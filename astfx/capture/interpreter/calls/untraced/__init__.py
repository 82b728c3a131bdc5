"""Predicting what code that is not traced will change: `operands` reads bytecode, `writes` sums up one function, and
`reach` finds the objects and further functions that a call can get to. `calls/opaque.py` acts on the answer.
"""
