"""`attn_implementation="packattn_auto"`: the backbone packs a padded batch itself, and returns `[B, T, ...]` results.

`limits` says whether a call can be packed, and whether its prefixes can be shared. `tokens` finds the tokens to
compute, and `layout` places them in one row. `backbone` runs the model on that row, and `outputs` puts the results
back. `savings` keeps the count.
"""
