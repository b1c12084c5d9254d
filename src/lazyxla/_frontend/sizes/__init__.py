"""Bounded dynamic shapes: a buffer is padded to its bound, and its real sizes are scalars in the graph.

`x[mask]` has `n` rows, at most `len(x)`. PyTorch sees `n` as a `SymInt`. Each op on the selection runs on all `len(x)`
rows, by a rule that keeps the padding out of the result, so one program serves every `n`.

Where a size is made: `selections` and `unique` (from data), and `uploads` (from the host).
With the switch off, a size from data is a plain integer: `measuring` reads it, and `counted` records the op with it.
What a size is: `expr`, with `intervals` and `memo`. Its value is either `in_graph` or read `on_host`.
How PyTorch sees a size: `sym_node` and `shortcuts`, and the patches in `python_numbers` and `cpu_operands`.
What a tensor is: `geometry` and `strides` (its layout), `padded` (its value), and `padded_views`.
How an op runs: `interception` or a kernel sees a dynamic size, and calls `dispatch`. An op with a lowering goes to
`recording`, with `dynamic_call`, `dynamic_plans` and `matching`, and gets the padded op that automatic padding would.
Other ops have rules in `memory`, `view_ops` and `composites`, which `rule_table` declares. An op with no rule goes to
`exact`.
"""
