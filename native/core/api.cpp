// The C interface of the core.
