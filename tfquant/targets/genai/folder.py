"""What onnxruntime-genai reads beside the model: its config, the tokenizer and the chat template."""

import json
from pathlib import Path
from typing import Any

from tfquant.errors import TfquantError, summary
from tfquant.files import PathLike, as_path
from tfquant.loading.hub import is_hub_name, repository_of
from tfquant.runtimes.session import Session

MODEL_FILE = "model.onnx"
_NEEDED = ("tokenizer.json", "tokenizer_config.json")
_COPIED = (*_NEEDED, "chat_template.jinja", "special_tokens_map.json")
_READ = ("config.json", "generation_config.json")
# For a model that says nothing of its limit. genai reserves a cache of this length unless it is given `max_length`.
_USUAL_CONTEXT = 2048
# A tokenizer without a limit has one of about 1e30.
_LONGEST_CONTEXT = 2**24


def tokenizer_files(source: PathLike | None) -> dict[str, bytes]:
    """By name, from a folder or from Hugging Face."""
    how = f"Pass tokenizer='hf://NAME', or a folder with {' and '.join(_NEEDED)}; in the shell, --tokenizer."
    if source is None:
        raise TfquantError(f"onnxruntime-genai needs the tokenizer's files, and the model does not name them. {how}")
    folder = _downloaded(str(source), how) if is_hub_name(source) else as_path(source)
    folder = folder.parent if folder.is_file() else folder
    files = {name: (folder / name).read_bytes() for name in (*_COPIED, *_READ) if (folder / name).is_file()}
    if missing := [name for name in _NEEDED if name not in files]:
        raise TfquantError(f"{source} has no {' and no '.join(missing)}. {how}")
    return files


def folder_files(files: dict[str, bytes], session: Session, vocabulary: int, is_fused: bool) -> dict[str, bytes]:
    """All but the model. `files` are the `tokenizer_files`."""
    tokenizer, settings, config, generation = (_parsed(files, name) for name in (*_NEEDED, *_READ))
    ids = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    words = tokenizer.get("model", {}).get("vocab", ())
    if len(words) > vocabulary:
        raise TfquantError(
            f"The tokenizer has {len(words):,} tokens, and the model {vocabulary:,}. Pass the model's own."
        )

    def token_id(kind: str) -> int | list[int] | None:
        token = settings.get(f"{kind}_token")
        known = [each.get(f"{kind}_token_id") for each in (generation, config)]
        known.append(ids.get(token["content"] if isinstance(token, dict) else token))
        return next((found for found in known if found is not None), None)

    start, end, padding = map(token_id, ("bos", "eos", "pad"))
    if end is None:
        raise TfquantError("The tokenizer's files name no end token. Add eos_token to its tokenizer_config.json.")
    first_end = end[0] if isinstance(end, list) else end
    limits = config.get("max_position_embeddings"), config.get("n_positions"), settings.get("model_max_length")
    context = next((int(limit) for limit in limits if limit and limit < _LONGEST_CONTEXT), _USUAL_CONTEXT)
    pasts = [session.stored_inputs[place] for place in session.links]
    decoder = {
        "filename": MODEL_FILE,
        "num_hidden_layers": len(pasts) // 2,
        "num_key_value_heads": pasts[0].shape[1],
        "head_size": pasts[0].shape[3],
    }
    model = {
        "type": "decoder",
        "vocab_size": vocabulary,
        "context_length": context,
        "bos_token_id": first_end if start is None else start,
        "eos_token_id": end,
        "pad_token_id": first_end if padding is None else padding,
        "decoder": decoder,
    }
    search = {"max_length": context, "past_present_share_buffer": is_fused}
    written = {"genai_config.json": json.dumps({"model": model, "search": search}, indent=2).encode()}
    return written | {name: content for name, content in files.items() if name in _COPIED}


def _downloaded(name: str, how: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        folder = Path(hf_hub_download(repository_of(name), _NEEDED[0])).parent
        for file in (*_COPIED[1:], *_READ):
            try:
                hf_hub_download(repository_of(name), file)
            except EntryNotFoundError:
                continue
    except Exception as error:  # The client's errors share no base class.
        raise TfquantError(f"Cannot get the tokenizer of {name}: {summary(error)}. {how}") from error
    return folder


def _parsed(files: dict[str, bytes], name: str) -> dict[str, Any]:
    try:
        return dict(json.loads(files.get(name, "{}")))
    except (ValueError, TypeError) as error:
        raise TfquantError(f"The tokenizer's {name} is damaged: {summary(error)}. Get it again.") from error
