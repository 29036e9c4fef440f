"""cuDNN layers that choose their algorithm and workspace after the first pass."""
