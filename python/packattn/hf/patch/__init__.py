"""All that changes transformers: learning which models choose packattn, and wrapping those."""
