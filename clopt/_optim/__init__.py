"""Optimizers: how one is declared, compiled into passes, stepped and saved."""
