"""Ways of collecting votes on a round's pairs."""
