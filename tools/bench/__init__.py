"""One module for each subcommand of `binpool bench`; each defines `command`."""
