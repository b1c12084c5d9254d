"""The `lazyxla` command."""
