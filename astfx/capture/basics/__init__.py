"""What all of the tracer builds on: graph values, the journal, blocks, options and limits."""
