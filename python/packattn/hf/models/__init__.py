"""What packattn knows of models: their families, their profiles, and which of their layers act on each token alone."""
