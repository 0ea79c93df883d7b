"""`attn_implementation="packattn_auto"`: a script gets what the model's default backend would have given it.

A token is dropped or shared only on evidence that nothing can tell. `decide` says whether a call may leave the default
backend (`default`), and whether its prefixes may be shared. `evidence` says whether its padding is read, and `tokens`
finds the tokens to compute. `placement` puts them in one row, `pack` makes the backbone's inputs for it, and `unpack`
and `head` put the results back. `savings` keeps the count.
"""
