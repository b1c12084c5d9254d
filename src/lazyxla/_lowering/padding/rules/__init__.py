"""The padding rules, a file for each op family."""
