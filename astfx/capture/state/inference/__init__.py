"""What is known of a node's value: its type at once, and its rank, dtype and length on demand."""
