"""The `cspca` subcommands. Each module has `add_arguments(parser)` and `run(arguments) -> exit status`."""
