"""Time and peak memory of `tiwizi gguf`, and its conversion beside llama.cpp's own converter.

python -m benchmarks.gguf_export MODEL --converter llama.cpp/convert_hf_to_gguf.py
python -m benchmarks.gguf_export MODEL --as-3b --quant Q8_0

With --as-3b, only MODEL's tokenizer is used, with random weights of Qwen2.5-3B's shape (16 GB of disk).
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import torch
from gguf import GGUFReader
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

from tiwizi.inputs import open_model

CONVERT_ONLY = """
import sys
from pathlib import Path
from tiwizi.lineage import load_tokenizer, open_lineage
from tiwizi.spaces.metadata import ModelMetadata
from tiwizi.training.export.conversion import read_vocabulary, write_gguf
lineage = open_lineage(sys.argv[1])
vocabulary = read_vocabulary(load_tokenizer(lineage), lineage.config.vocab_size, lineage.stop_ids)
write_gguf(lineage, vocabulary, ModelMetadata("model"), Path(sys.argv[2]))
"""


def write_3b_model(tokenizer_from: Path, directory: Path) -> Path:
    config = Qwen2Config.from_dict(
        {
            "vocab_size": 151_936,
            "hidden_size": 2048,
            "intermediate_size": 11_008,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
        }
    )
    config.save_pretrained(directory)
    AutoTokenizer.from_pretrained(tokenizer_from).save_pretrained(directory)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    noise = (0.01 * torch.randn(1 << 22, generator=torch.Generator().manual_seed(0))).bfloat16()
    shards = {}
    for index, (name, weight) in enumerate(skeleton.named_parameters()):
        values = noise[index:].repeat(weight.numel() // (len(noise) - index) + 1)[: weight.numel()]
        values = values.view(weight.shape) + ("norm" in name)
        shards[name] = f"model-{index:05d}.safetensors"
        save_file({name: values}, directory / shards[name])
    (directory / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": shards})
    )
    return directory


def report_resource_usage(name: str, *arguments: object) -> None:
    """Run Python with `arguments` and print its time and peak memory, without mapped files. Linux only."""
    start_time, peak, cpu_seconds = time.perf_counter(), 0, 0.0
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr) as child:
        process = psutil.Process(child.pid)
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                peak, cpu_seconds = max(peak, memory.rss - memory.shared), sum(process.cpu_times()[:2])
            time.sleep(0.02)
    if child.returncode:
        sys.exit(f"{name} failed")
    print(
        f"| {name} | {time.perf_counter() - start_time:.1f} | {cpu_seconds:.1f} | {peak / 1e9:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quant", default="Q4_K_M")
    parser.add_argument("--converter")
    parser.add_argument("--as-3b", action="store_true")
    options = parser.parse_args()
    with TemporaryDirectory() as temporary:
        work, model = Path(temporary), open_model(options.model).directory
        model = write_3b_model(model, work / "model") if options.as_3b else model
        print("| Job | Seconds | CPU seconds | Peak GB |\n|---|--:|--:|--:|")
        if options.converter:
            files = work / "ours.gguf", work / "theirs.gguf"
            report_resource_usage("Tiwizi, F16 only", "-c", CONVERT_ONLY, model, files[0])
            report_resource_usage(
                "llama.cpp's converter", options.converter, model, "--outtype", "f16", "--outfile", files[1]
            )
            our_tensors, reference_tensors = (
                {part.name: part.data.tobytes() for part in GGUFReader(file).tensors} for file in files
            )
            equal_count = sum(our_tensors.get(name) == data for name, data in reference_tensors.items())
            print(f"{equal_count} of {len(reference_tensors)} identical")
        command = [
            "-m",
            "tiwizi",
            "gguf",
            model,
            "--quant",
            options.quant,
            "--out",
            work / "out",
        ]
        report_resource_usage(f"tiwizi gguf to {options.quant}, verified", *command)


if __name__ == "__main__":
    main()
