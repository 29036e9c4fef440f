"""What the Triton passes raise to `passes`, which imports them."""


class TritonFailed(Exception):
    """A kernel could not be built or launched. `passes.falls_back` catches it, so no caller sees it."""
