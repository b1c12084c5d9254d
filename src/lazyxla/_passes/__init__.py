"""Graph -> Graph: padding to bounds, and the choice of when to pad and how far."""
