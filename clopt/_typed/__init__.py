"""What type checkers and editors see. `make stubs` writes these files from the declarations."""
