"""The three forms that a batch takes, and the planned mask that each becomes."""
