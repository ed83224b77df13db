"""The command line.

A subcommand is a function of the same name, whose docstring is the text of `--help`. It gets its
`Communicator` from `context.obj`, and imports only what it needs.
"""
