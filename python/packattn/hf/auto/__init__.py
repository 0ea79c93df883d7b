"""`attn_implementation="packattn_auto"`: the backbone packs a padded batch itself, and returns `[B, T, ...]` results.

`limits` says whether a call can be packed, and whether its prefixes can be shared. `tokens` finds the tokens to
compute, `layout` places them in one row, and `row` makes the backbone's inputs for it. `backbone` runs the model, and
`outputs` puts the results back. `savings` keeps the count.
"""
