"""`conj_physical` decomposes into a helper, so the schema does not pair its other forms with the helper's lowering."""

from lazyxla._frontend.kernel_table import declare
from lazyxla._frontend.recorder import recording_kernel

for name in ("aten::conj_physical.out", "aten::conj_physical_"):
    declare(name, recording_kernel(name, "aten::_conj_physical"))
