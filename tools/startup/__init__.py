"""The folder that `binpool run` puts on PYTHONPATH. It must hold no other importable name."""
