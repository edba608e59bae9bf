"""Records, file formats, the vote store, tokens and packing."""
