"""`lazyxla.capture`: a step that is replayed without its Python.

`function` decides, for each call, between replaying, watching the Python and just running it. It keeps an
`entry` for each kind of call.
What a call depends on is a `call.Call`: its `arguments`, the Python state in its `surroundings`, and the `tensors` in
both. Calls with equal keys are taken to record the same ops.
`watching` runs the Python and takes down a `recording`, with the help of `host_work`, `segmenting` and `effects`.
A recording refers to tensors only by their place in the call, and gets its other inputs from `sources`.
`playing` repeats a recording for another call, if possible `in_place`. `comparing` says how two recordings differ.
"""
