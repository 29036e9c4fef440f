"""The planner that serves all layers. A layer describes a `Problem`; `planner.run` does the rest."""
