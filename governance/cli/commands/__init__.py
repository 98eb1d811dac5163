"""One module for each group of commands. A command function's docstring is its --help text."""
