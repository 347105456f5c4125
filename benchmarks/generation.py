"""`python -m benchmarks.generation [quality|speed|runtimes]`: SmolLM2-135M-Instruct.

`quality` scores the built artifact beside llama.cpp's stock recipes, on a text that no build has
seen, and draws docs/generation.svg. `speed` asks the agent and a bare llama-server in turn.
`runtimes` times llama.cpp and onnxruntime-genai. The build is cached, and takes minutes at first.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

import httpx
import numpy as np
import psutil

from benchmarks.peers import use_peers
from edgefleet_builder.generation.scoring import WINDOW, Scorer, cores, run_program
from edgefleet_builder.generation.source import open_chat_source
from edgefleet_builder.importing import find_source
from edgefleet_builder.progress import Progress
from edgefleet_targets.runtimes.llama_cpp.programs import SERVER, find_program
from tests.builder.environments import framework
from tests.support.language import SMOL, python_reference, smol_release
from tests.support.processes import AgentProcess
from tests.support.site import Site
from tests.support.waiting import eventually

NAME = SMOL.rpartition("/")[2]
RECIPES = ("Q4_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
WINDOWS, TOKENS = 24, 64
PLOT = Path(__file__).parents[1] / "docs" / "generation.svg"


def float_model():
    return open_chat_source(find_source(SMOL, Path(), Progress()), None, Progress())


def quantise(folder, recipe, *options):
    arguments = [*options, float_model().path, path := folder / f"{recipe}.gguf", recipe, cores()]
    run_program("llama-quantize", arguments, folder)
    return path


def quality(folder):
    source, (calibration, _, unseen) = float_model().path, python_reference()
    (folder / "text.txt").write_text(calibration)
    sizes = ["--ctx-size", WINDOW, "--batch-size", WINDOW, "--chunks", 16, "--threads", cores()]
    files = ["--model", source, "--file", "text.txt", "--output", "importance.gguf"]
    run_program("llama-imatrix", [*files, *sizes, "--no-ppl"], folder)
    models = {it: quantise(folder, it, "--imatrix", "importance.gguf") for it in RECIPES}
    models["Edgefleet"] = smol_release(folder) / "x86-cpu" / "model.gguf"
    scorer, points = Scorer(source, unseen, WINDOWS, folder), {}
    for name, path in models.items():
        it, size = scorer.score(path), path.stat().st_size / 1e6
        points[name] = size, it.same_top, it.margin
        print(
            f"{name:10} {size:6.1f} MB  {it.same_top:.1f}% +-{it.margin:.1f} of {it.tokens}  "
            f"KL {it.kl_divergence:.4f}  perplexity {it.perplexity:.2f}, "
            f"from {it.source_perplexity:.2f}",
            flush=True,
        )
    PLOT.write_text(plot(points))


def plot(points):
    def x(megabytes):
        return round(60 + (megabytes - 85) * 8, 1)

    def y(share):
        return round(20 + (100 - share) * 12, 1)

    def text(at, words, anchor="middle"):
        return f'<text x="{at[0]}" y="{at[1]}" text-anchor="{anchor}">{words}</text>'

    stock = " ".join(f"{x(points[it][0])},{y(points[it][1])}" for it in RECIPES)
    parts = [
        '<rect width="620" height="370" fill="#fff"/>',
        f'<path d="M60 20H{x(125)}V{y(95)}H60z" fill="#3aa66a" opacity=".15"/>',
        text((66, 36), "The aim", "start"),
        *(f'<path d="M60 {y(it)}H600" stroke="#ddd"/>' for it in range(75, 101, 5)),
        *(text((52, y(it) + 4), f"{it}%", "end") for it in range(75, 101, 5)),
        *(text((x(it), 340), it) for it in range(90, 151, 10)),
        text((330, 362), "Megabytes. Bars are 95% intervals of the share of unchanged top tokens."),
        f'<polyline points="{stock}" fill="none" stroke="#8d99a6"/>',
    ]
    for name, (size, share, margin) in points.items():
        colour, side = ("#8d99a6", 1) if name in RECIPES else ("#2a7ab9", -1)
        parts += [
            f'<path d="M{x(size)} {y(share - margin)}V{y(share + margin)}" stroke="{colour}"/>',
            f'<circle cx="{x(size)}" cy="{y(share)}" r="5" fill="{colour}"/>',
            text((x(size) + 8 * side, y(share) + 4 + 12 * side), name, ("end", "start")[side > 0]),
        ]
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 620 370" width="620" '
    return "\n".join([head + 'font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])


def stream(client, text, tokens):
    """Gives the seconds to the first token and to the last, and the usage."""
    body = {
        "model": NAME,
        "messages": [{"role": "user", "content": text}],
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0,
        "max_tokens": tokens,
        "logit_bias": {"0": -100, "2": -100},  # So that no answer ends early.
    }
    start, first = time.perf_counter(), None
    with client.stream("POST", "/v1/chat/completions", json=body) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                if first is None and any(it["delta"].get("content") for it in event["choices"]):
                    first = time.perf_counter() - start
    return first, time.perf_counter() - start, event["usage"]


def cpu_seconds(processes):
    return np.array([sum(it.cpu_times()[:2]) for it in processes])


def race(sides, processes, what, rounds, prompts, tokens):
    """`prompts` gives each caller's text for a round. Each side's last process runs the model."""
    firsts, rates, used = ({it: [] for it in sides} for _ in range(3))
    for number in range(rounds):
        for name, client in list(sides.items())[:: -1 if number % 2 else 1]:
            before = cpu_seconds(processes[name])
            with ThreadPoolExecutor(4) as pool:
                jobs = [pool.submit(stream, client, it, tokens) for it in prompts(number)]
            used[name].append(cpu_seconds(processes[name]) - before)
            first, last, usage = zip(*(it.result() for it in jobs), strict=True)
            firsts[name].append(1000 * statistics.fmean(first))
            written = sum(it["completion_tokens"] for it in usage)
            # One of several may begin before the others are read, so their prompts count too.
            rate = written / max(last) if len(jobs) > 1 else (written - 1) / (last[0] - first[0])
            rates[name].append(rate)
    later = statistics.median(a - b for a, b in zip(*firsts.values(), strict=True))
    share = statistics.median(a / b for a, b in zip(*rates.values(), strict=True))
    print(f"{what} ({usage[0]['prompt_tokens']} tokens): {later:+.0f} ms, {share:.1%}")
    for name in sides:
        first, rate = statistics.median(firsts[name]), statistics.median(rates[name])
        *others, model = 1000 * np.mean(used[name], axis=0)
        print(
            f"  {name:13} first token {first:7.0f} ms, {rate:5.1f} tokens a second. A round took "
            f"{model:.0f} ms of the core for the model, and {sum(others):.0f} beside it",
            flush=True,
        )


def speed(folder):
    """Each side has the same one core, so all that the agent does is taken from the model."""
    built, core, socket = smol_release(folder), [max(os.sched_getaffinity(0))], folder / "bare.sock"
    command = [find_program(SERVER), "--model", built / "x86-cpu" / "model.gguf", "--host", socket]
    command += ["--threads", "1", "--parallel", "4", "--ctx-size", "16384"]
    bare = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    with closing(Site(folder)) as site:
        agent = AgentProcess(site.enrol("one").folder)
        try:
            agent.start("--heartbeat", "30s")
            site.await_online("one")
            site.client.publish(built)
            rollout = site.start_rollout("1.0.0", model=NAME)
            site.client.wait_for_rollout(rollout["id"], timeout_seconds=600)
            eventually(lambda: site.client.device("one") and socket.exists())
            time.sleep(15)  # The device times a new release.
            (runtime,) = agent.workers()[0].children()
            own = [*(it for it in agent.family() if it != runtime), runtime]
            processes = {"agent": own, "llama-server": [psutil.Process(bare.pid)]}
            for process in chain(*processes.values()):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, core)
            transport = httpx.HTTPTransport(uds=str(socket))
            sides = {
                "agent": httpx.Client(base_url=agent.url, timeout=600, trust_env=False),
                "llama-server": httpx.Client(base_url="http://x", timeout=600, transport=transport),
            }
            long, run = python_reference()[2][:8250], partial(race, sides, processes)
            run("One caller", 6, lambda n: [f"Tell me story {n}."], TOKENS)
            run("Four callers", 6, lambda n: [f"Poem {n}{it}?" for it in "abcd"], TOKENS)
            run("A long prompt", 2, lambda n: [f"{n} {long}"], 16)
            run("Its prefix again", 4, lambda n: [f"1 {long} Question {n}?"], 32)
            for name, family in processes.items():
                print(f"{name}: {sum(it.memory_info().rss for it in family) / 1e6:.0f} MB")
        finally:
            bare.kill()
            agent.kill_family()


def runtimes(folder):
    """Each with its usual 4-bit recipe, on one thread."""
    use_peers("genai", "onnxruntime-genai==0.18.0 onnxruntime==1.32.0")
    import onnxruntime_genai as genai

    source = float_model().checkpoint.folder
    convert = [framework("pytorch"), "-m", "onnxruntime_genai.models.builder", "-i", source]
    convert += ["-o", folder / "genai", "-p", "int4", "-e", "cpu", "-c", folder / "cache"]
    subprocess.run(
        convert, env=os.environ | {"PYTHONPATH": sys.path[0]}, check=True, capture_output=True
    )
    config = genai.Config(str(folder / "genai"))
    config.overlay('{"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}')
    model, gguf = genai.Model(config), quantise(folder, "Q4_0")
    found = {"onnxruntime-genai": [], "llama.cpp": []}
    for _ in range(3):
        (options := genai.GeneratorParams(model)).set_search_options(max_length=512, min_length=511)
        times = [time.perf_counter()]
        genai.Generator(model, options).append_tokens(list(range(100, 100 + WINDOW)))
        times.append(time.perf_counter())
        (generator := genai.Generator(model, options)).append_tokens([100])
        times.append(time.perf_counter())
        for _ in range(TOKENS):
            generator.generate_next_token()
        rates = WINDOW / (times[1] - times[0]), TOKENS / (time.perf_counter() - times[2])
        found["onnxruntime-genai"].append(rates)
        sizes = ["-p", WINDOW, "-n", TOKENS, "-t", 1, "-r", 1, "--no-warmup", "-o", "json"]
        command = [find_program("llama-bench"), "-m", gguf, *map(str, sizes)]
        said = subprocess.run(command, capture_output=True, check=True).stdout
        found["llama.cpp"].append([it["avg_ts"] for it in json.loads(said)])
    for name, runs in found.items():
        reads, writes = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:18} reads {reads:4.0f} and writes {writes:4.0f} tokens a second")


def main(*names):
    for measure in (quality, speed, runtimes):
        if measure.__name__ in names or not names:
            with tempfile.TemporaryDirectory(prefix="edgefleet-generation-") as folder:
                measure(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
