"""From a model's name on Hugging Face to a chat in onnxruntime-genai. It needs the `hub` and `genai` extras."""

import argparse
import json
from pathlib import Path
from pydoc_data.topics import topics

import onnxruntime_genai as genai

import tfquant

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "name", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model that KerasHub converts"
)
parser.add_argument("--text", type=Path, help="a .txt file like what the model will read")
parser.add_argument("--ask", nargs="+", default=["What is the capital of France?", "And what river runs through it?"])
parser.add_argument(
    "--folder", type=Path, default=Path("chat_model"), help="if it is there already, it is used as it is"
)
options = parser.parse_args()

if not options.folder.exists():
    text = options.text or Path("text.txt")
    if not options.text:  # Some pages of Python's language reference stand in for your text.
        text.write_text(" ".join(" ".join(topics.values()).split()[:1500]), encoding="utf-8")
    quantized = tfquant.quantize(f"hf://{options.name}", text, "onnxruntime-genai")
    print(tfquant.export(quantized, options.folder))

# From here on, only onnxruntime-genai is needed.
model = genai.Model(str(options.folder))
tokenizer, messages = genai.Tokenizer(model), []
for question in options.ask:
    messages.append({"role": "user", "content": question})
    prompt = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(messages), add_generation_prompt=True))
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=len(prompt) + 60)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    answer = tokenizer.decode(generator.get_sequence(0)[len(prompt) :])
    messages.append({"role": "assistant", "content": answer})
    print(f"> {question}\n{answer}")
