"""Fine-tune SmolLM2-135M on Python's language reference, then let the result speak."""

import json
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

FOLDER = Path("runs/demo")
STEPS = 24
PROMPT = 'The "with" statement'


def train() -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    data = FOLDER / "reference.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in dict.fromkeys(topics.values())))
    # With no layout given, Plait shards over all GPUs.
    size = (
        "--seq-len 1024 --global-batch-size 8"
        if torch.cuda.is_available()
        else "--seq-len 128 --global-batch-size 4 --sharding 2"
    )
    flags = (
        f"--model HuggingFaceTB/SmolLM2-135M --data {data} --output-dir {FOLDER} --max-steps {STEPS} "
        f"--learning-rate 3e-4 --warmup-steps 2 --eval-share 0.02 --eval-steps 6 {size}"
    )
    print(f"$ plait train {flags}", flush=True)
    if status := subprocess.call([sys.executable, "-m", "plait", "train", *flags.split()]):
        sys.exit(status)
    return FOLDER / f"checkpoint-{STEPS}"


def sample(checkpoint: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    model = AutoModelForCausalLM.from_pretrained(checkpoint)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    ids = model.generate(**prompt, max_new_tokens=60, repetition_penalty=1.2, pad_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(ids[0], skip_special_tokens=True)


if __name__ == "__main__":
    checkpoint = train()
    print(f"\nA sample from {checkpoint}:\n\n{sample(checkpoint)}")
