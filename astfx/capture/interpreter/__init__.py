"""Gives each construct of rewritten Python its meaning under a trace. Rewritten code enters through `stager`."""
