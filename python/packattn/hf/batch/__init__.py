"""A batch as a model is given it: its marks, the arithmetic on its documents, its refusals and its completion."""
