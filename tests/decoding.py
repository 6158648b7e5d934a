"""Decoding with a cached ONNX file in plain onnxruntime, as a user's program would."""

import numpy as np
import onnxruntime


def open_exact(path):
    """It keeps the inputs of 4-bit products in float, so that only the cache can differ from the model."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    return onnxruntime.InferenceSession(path, options)


def decode(path, ids, prompts, others=None, side="right"):
    """Reads `prompts[row]` tokens of each row at once, padded, and then one at a time. Returns each row's outputs."""
    session, width, rows = open_exact(path), max(prompts), range(len(ids))
    spans = [slice(count) if side == "right" else slice(width - count, None) for count in prompts]
    tokens, mask = np.zeros((2, len(ids), width), np.int64)
    for row in rows:
        tokens[row, spans[row]], mask[row, spans[row]] = ids[row, : prompts[row]], 1
    specs = session.get_inputs()
    past = {x.name: np.zeros((len(ids), x.shape[1], 0, x.shape[3]), "float32") for x in specs if "past" in x.name}
    feed = {x.name: others[x.name] for x in specs if x.name in (others or {})}
    first, *present = session.run(None, {"input_ids": tokens, "attention_mask": mask, **past, **feed})
    outputs = [first[row, spans[row]] for row in rows]
    for step in range(ids.shape[1] - width):
        tokens = np.int64([[ids[row, prompts[row] + step]] for row in rows])
        mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=1)
        past = dict(zip(past, present, strict=True))
        new, *present = session.run(None, {"input_ids": tokens, "attention_mask": mask, **past, **feed})
        outputs = [np.concatenate([outputs[row], new[row]]) for row in rows]
    return outputs
