"""One module for each subcommand of `binpool`; each defines `command`."""
