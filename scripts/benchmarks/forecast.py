"""The forecast of `--dry-run`, beside the time that the same command then takes."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TASK = Path(__file__).parents[1] / "arithmetic_task.py"
STUDY = "eval task.jsonl --models smol smol:8bit --scorer number --max-new-tokens 48 --limit 40 --samples 4 -o study"


def worked_study(repeats: int) -> None:
    """Its first two arms, on fewer rows. Each command has a process of its own, and is timed once."""
    command = [sys.executable, "-m", "cftokens", *STUDY.split(), "--json"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.jsonl").write_bytes(subprocess.check_output([sys.executable, TASK]))
        started = time.perf_counter()
        dry = json.loads(subprocess.check_output([*command, "--dry-run"], cwd=folder))
        print(f"| a dry run, which takes {time.perf_counter() - started:.0f} s | {dry['seconds']:.0f} s |", flush=True)
        started = time.perf_counter()
        subprocess.check_output(command, cwd=folder)
        seconds = time.perf_counter() - started
    print(f"| making the {dry['missing']} rows | {seconds:.0f} s | the forecast is {dry['seconds'] / seconds:.2f}x |")
