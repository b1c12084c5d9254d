"""How each op runs on tensors that are padded to bounds. Automatic padding and bounded sizes both use these rules."""
