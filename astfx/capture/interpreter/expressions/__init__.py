"""Python's expressions, calls aside: attributes, subscripts, operators, containers and f-strings."""
