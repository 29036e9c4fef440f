"""`binpool doctor`: checks of the installation, and of what the simulator assumes about a GPU."""
