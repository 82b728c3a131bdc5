"""Changes that outlive a call: to attributes, to global and closure variables, and to mutable arguments."""
