"""What the Triton passes raise to `device`, which imports them."""


class TritonFailed(Exception):
    """A kernel could not be built or launched. `device.falls_back` catches it, so no caller sees it."""
