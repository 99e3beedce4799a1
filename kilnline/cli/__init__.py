"""The `kilnline` command. Each module adds one subcommand and imports its work late."""
