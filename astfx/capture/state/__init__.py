"""What one attempt at tracing keeps: the trace, graph values, the journal, and where objects came from."""
