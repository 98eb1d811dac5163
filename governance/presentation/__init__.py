"""Charts, formatting and metric selection shared by the command line, the console and the reports."""
