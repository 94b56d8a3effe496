"""Ranks that know only torchrun's variables, and so do for each other what `mpiexec` would."""
