"""Runs every benchmark on an idle machine, stores its figures as JSON, and writes the pages that quote them.

Models and finished results stay in FOLDER, so a run that was stopped goes on where it was. Each benchmark has a process
of its own. On a GPU it runs those that are in torch, in bfloat16, and their results are stored beside the CPU's.
"""

import argparse
import datetime
import importlib
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent))
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

MODULES = {
    "pretrained": ("tagging", "vit", "flowers"),
    "pairs": ("reranking", "reranking_int8", "questions", "entailment"),
    "detectors": ("detection", "detection_from_scratch", "detection_untuned"),
    "detector_peer": ("detection_peer",),
    "whisper": ("whisper", "whisper_int8"),
    "peers": ("tagging_int8", "vit_int8"),
    "comparison": ("comparison",),
    "decoding": ("generation",),
    "serving": ("serving",),
    "starting": ("starting",),
    "training_cost": ("training_cost",),
    "objectives": ("objectives",),
    "families": ("families",),
    "long_recording": ("long_recording",),
    "large_traces": ("large_traces",),
    "scaling": ("scaling",),
    "kills": ("kills",),
}
BENCHMARKS = {name: module for module, names in MODULES.items() for name in names}
ON_A_GPU = ("tagging", "vit", "whisper", "reranking", "questions", "detection", "generation")
_LIBRARIES = ("torch", "transformers", "onnxruntime", "faster-whisper", "sentence-transformers")


def machine(device):
    import torch

    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) if sys.platform == "linux" else None
    installed = {each.name.replace("_", "-"): each.version for each in importlib.metadata.distributions()}
    return {
        "processor": named[1] if named else platform.processor(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(device),
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in _LIBRARIES if name in installed},
        "commit": subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=HERE, text=True).strip(),
        "date": str(datetime.date.today()),
    }


def measure(name, arguments, file):
    from harness import Harness

    os.environ["HALTWISE_HOME"] = str(arguments.folder / "home")
    benchmark = getattr(importlib.import_module(BENCHMARKS[name]), name)
    found = benchmark(Harness(arguments.data, arguments.folder, arguments.device))
    rounded = json.loads(json.dumps(found), parse_float=lambda each: float(f"{float(each):.4g}"))
    file.write_text(json.dumps({"machine": machine(arguments.device), **rounded}, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("data", "folder"):
        parser.add_argument(name, type=lambda each: Path(each).resolve())
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--here", action="store_true", help="measure in this process, and write no page")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is no folder. docs/benchmarks.md says what it should hold.")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    is_cpu, failed = arguments.device == "cpu", []
    for name in arguments.only or (BENCHMARKS if is_cpu else ON_A_GPU):
        file = arguments.folder / (f"{name}.json" if is_cpu else f"{name}-gpu.json")
        if arguments.here:
            measure(name, arguments, file)
        elif not file.exists():
            print(f"== {name}", flush=True)
            subprocess.run([sys.executable, *sys.argv, "--here", "--only", name], check=False)
        if file.exists():
            shutil.copy(file, HERE / "results")
        else:
            failed.append(name)
    if not arguments.here:
        importlib.import_module("pages").write()
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
