"""Each form of a batch has a module with the same functions.

- `admit(call, batch)` refuses what the form rules out, and returns the completed inputs and the batch to match.
- `plan(call, batch, attention_mask, rows, tokens, arguments)` answers transformers' request for a mask.
- `paths(batch, device)` plans the paths of a hybrid's layers.
- `earlier(batch, device)` counts the keys before each token, or is None if that cannot be told.
"""

from packattn.hf.masks import rows, split, tree

FORMS = {"rows": rows, "tree": tree, "split": split}
