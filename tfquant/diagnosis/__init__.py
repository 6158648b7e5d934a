"""How far a quantized model is from the float one, which tensors cause that, and what would help.

The check in `quantize`, its repairs, `compare` and `search` all ask here.
"""
