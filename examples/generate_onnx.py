"""Write a language model's whole `generate` to one ONNX file, and decode with onnxruntime alone.

Needs `pip install 'astfx[onnx]' transformers`, and downloads distilgpt2 (350 MB) from the Hugging Face Hub.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers

import astfx

PROMPTS = ["The lighthouse keeper opened the door and", "Three reasons to"]


def export(model: transformers.PreTrainedModel, path: Path, **options: object) -> None:
    """The file has the loop, the key-value cache and the test for the end. The batch and the length may vary."""
    ids = torch.ones(1, 4, dtype=torch.long)
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    astfx.export_onnx(model.generate, kwargs=inputs | options, f=path, output_names=["tokens"])


def decode(path: Path, input_ids: np.ndarray, attention_mask: np.ndarray) -> np.ndarray:
    """This needs neither torch nor transformers."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run(["tokens"], {"input_ids": input_ids, "attention_mask": attention_mask})[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name on the Hub, or its folder")
    parser.add_argument("-o", "--output", type=Path, help="keep the ONNX file here")
    args = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    options = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}

    with tempfile.TemporaryDirectory() as folder:
        path = args.output or Path(folder, "generate.onnx")
        export(model, path, **options)
        print(f"{path.name}: {path.stat().st_size / 1e6:.0f} MB")
        batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
        tokens = decode(path, batch.input_ids.numpy(), batch.attention_mask.numpy())
    print(*map(repr, tokenizer.batch_decode(tokens, skip_special_tokens=True)), sep="\n")
    if tokens.tolist() != model.generate(**batch, **options).tolist():
        raise SystemExit("these differ from eager's tokens")
    print("These are eager's tokens.")


if __name__ == "__main__":
    main()
