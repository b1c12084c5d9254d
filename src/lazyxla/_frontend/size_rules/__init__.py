"""How the sizes of each op's results follow from its arguments, for a call at a new size or at a dynamic one.

`table.py` has the two ways to declare an op, and `arithmetic.py` the helpers of a rule. `renaming.py` lists the ops
that need no rule. The other modules have the rules. An op that is not declared is asked of PyTorch at every new size.
"""

from lazyxla._frontend.size_rules import arranging, indexing, layers, matrices, renaming, windows  # noqa: F401
from lazyxla._frontend.size_rules.arithmetic import REFUSALS, Refused, Requirement
from lazyxla._frontend.size_rules.table import DECLARATIONS, apply, apply_to_dynamic, declaration_of

__all__ = ["DECLARATIONS", "REFUSALS", "Refused", "Requirement", "apply", "apply_to_dynamic", "declaration_of"]
