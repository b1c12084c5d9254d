"""The c10d backend "xla" and the init method "xla://", which importing lazyxla has registered."""

from lazyxla.distributed import ProcessGroupXla

__all__ = ["ProcessGroupXla"]
