# The defaults: 4 layers of width 128, 0.89M parameters with byte tokens.
