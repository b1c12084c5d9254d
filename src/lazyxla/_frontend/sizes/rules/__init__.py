"""How each class of op treats padding, a file for each class. An op with no rule runs on its exact shapes."""
