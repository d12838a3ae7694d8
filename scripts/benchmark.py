"""cftokens beside its peers, interleaved in one run. Trust the ratios more than the rates.

    python scripts/benchmark.py [SECTION ...] [--repeats 3]

It prints the tables of docs/performance.md. Some sections run only when named: `shapes` is meant for a GPU, and
`stopping-real`, `drafts`, `keep`, `passages` and those of `audit` take long.
"""

import argparse

from benchmarks import (
    audits,
    constraints,
    decoders,
    decoding,
    engines,
    episodes,
    first_text,
    forecast,
    inside,
    launches,
    llama_cpp,
    memory,
    scheduler,
    servers,
    serving,
    shapes,
    stopping,
)

SECTIONS = {
    "single": decoding.single,
    "llama-cpp": llama_cpp.compare,
    "batch": decoding.batch,
    "quantized": decoding.quantized,
    "overhead": decoding.overhead,
    "fullness": scheduler.fullness,
    "uneven": scheduler.uneven,
    "long-prompt": scheduler.long_prompt,
    "release": scheduler.against_release,
    "release-prompts": scheduler.prompts_against_release,
    "pause": scheduler.longest_pause,
    "same-bits": scheduler.same_bits,
    "first-text": first_text.stream,
    "busy-core": first_text.busy_core,
    "run-edit": scheduler.run_edit,
    "forecast": forecast.worked_study,
    "gguf": engines.gguf,
    "vllm-processor": engines.vllm_processor,
    "memory": memory.peaks,
    "run-memory": memory.long_run,
    "speculative": decoders.speculative,
    "drafts": decoders.drafts,
    "lookup": decoders.lookup,
    "power": decoders.power,
    "schema": constraints.schema,
    "server": serving.clients,
    "hang-ups": serving.hang_ups,
    "protocols": episodes.protocols,
    "deciding-calls": episodes.deciding_calls,
    "episode-size": episodes.file_size,
    "slow-server": servers.slow_server,
    "failing-server": servers.failing_server,
    "llama-server": servers.our_noise,
    "episodes": episodes.conversation,
    "compare-logs": audits.compare_logs,
    "audit-false-alarms": audits.false_alarms,
    "audit-long": audits.long_false_alarms,
    "audit-catches": audits.tokens_to_catch,
    "launches": launches.count,
    "stopping": stopping.simulated,
    "sound-arms": stopping.sound_arms,
    "stopping-real": stopping.real,
    "locate": inside.locate_time,
    "locate-memory": inside.locate_memory,
    "keep": inside.keep,
    "passages": inside.passages,
    "shapes": shapes.llamas,
}
ON_REQUEST = (
    "shapes",
    "stopping-real",
    "keep",
    "passages",
    "audit-false-alarms",
    "audit-long",
    "audit-catches",
    "drafts",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.sections) - SECTIONS.keys():
        parser.error(f"there is no section {unknown.pop()}")
    for name in options.sections or [name for name in SECTIONS if name not in ON_REQUEST]:
        print(f"\n## {name}", flush=True)
        SECTIONS[name](options.repeats)


if __name__ == "__main__":
    main()
