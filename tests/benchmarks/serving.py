"""Depth-wise batching against packed batches that are not refilled, over HTTP on loopback.

Run on an idle machine: python tests/benchmarks/serving.py MODEL DATA [--soak]

Each request holds one input of the test split. The model gets one thread; HTTP and the clients share the other core.
Throughput is that of 64 clients who each send a request as soon as their last is answered. Latency is taken there, and
under random arrivals at shares of the whole batches' throughput. The two servers take turns, on the same arrivals,
and their rounds are pooled.

With --soak, one server gets 10,000 requests from more clients than its queue holds, a fifth of them bad or dropped.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import re
import sys
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
import haltwise
from approximate import approximately
from haltwise.inference.datasets import split_store
from processes import HALTWISE, running

CLIENTS = 64


def message(body, kind="application/json"):
    head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def request_for(source):
    if isinstance(source, str):
        return message(json.dumps({"text": source}).encode())
    head = f'--b0undary\r\nContent-Disposition: form-data; name="files"; filename="{source}"\r\n\r\n'.encode()
    return message(head + source.read_bytes() + b"\r\n--b0undary--\r\n", "multipart/form-data; boundary=b0undary")


class Client:
    """Bare sockets, because an HTTP library would take more time than the model."""

    def __init__(self, port):
        self.port, self.idle = port, []

    async def send(self, content):
        reader, writer = self.idle.pop() if self.idle else await asyncio.open_connection("127.0.0.1", self.port)
        writer.write(content)
        try:
            head = await reader.readuntil(b"\r\n\r\n")
        except (asyncio.IncompleteReadError, ConnectionError) as error:
            if time.monotonic() - getattr(writer, "used", time.monotonic()) < 4:  # Not the end of a keep-alive.
                raise error
            return await self.send(content)
        body = await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        writer.used = time.monotonic()
        self.idle.append((reader, writer))
        return int(head[9:12]), body

    async def timed(self, content, since):
        status, body = await self.send(content)
        assert status == 200, body
        return time.perf_counter() - since, body


async def closed_loop(port, requests):
    client, waiting, found, started = Client(port), iter(enumerate(requests)), {}, time.perf_counter()

    async def one():
        for index, each in waiting:
            found[index] = await client.timed(each, time.perf_counter())

    await asyncio.gather(*(one() for _ in range(CLIENTS)))
    return time.perf_counter() - started, [found[index] for index in range(len(requests))]


async def open_loop(port, requests, rate, seed):
    """A latency counts from when the request was due, so that a slow client hides no waiting."""
    client, generator, tasks, room = Client(port), random.Random(seed), [], asyncio.Semaphore(200)
    due = started = time.perf_counter()

    async def one(content, since):
        async with room:
            return await client.timed(content, since)

    for each in requests:
        due += generator.expovariate(rate)
        await asyncio.sleep(max(0, due - time.perf_counter()))
        tasks.append(asyncio.create_task(one(each, min(due, time.perf_counter()))))
    found = await asyncio.gather(*tasks)
    return time.perf_counter() - started, found


def start(stack, model, *flags):
    command = [*HALTWISE, "serve", model, "--port", 0, "--json", *flags]
    process = stack.enter_context(
        running(command, {"OMP_NUM_THREADS": os.environ.get("MODEL_THREADS", "1")}, stderr=None)
    )
    return int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])


def compare(arguments, requests, wanted):
    with ExitStack() as stack:
        ports = {
            name: start(stack, arguments.model, "--batching", name, "--batch-size", arguments.batch_size)
            for name in ("whole", "depth")
        }
        for port in ports.values():
            seconds, found = asyncio.run(closed_loop(port, requests))
            assert [json.loads(body)["predictions"][0] for _, body in found] == wanted
        print(f"Both gave predict's answers and depths for {len(requests)} inputs.")
        print("| Load | Batching | Inputs a second | p50 ms | p95 ms |\n|---|---|---|---|---|")
        count, capacity = round(arguments.seconds * len(requests) / seconds), None
        for share in (None, *arguments.loads):
            rounds = {name: [] for name in ports}
            for seed in range(arguments.rounds):
                chosen = random.Random(seed).choices(requests, k=round(count * (share or 1)))
                for name, port in list(ports.items())[:: 1 if seed % 2 else -1]:
                    load = open_loop(port, chosen, share * capacity, seed) if share else closed_loop(port, chosen)
                    taken, found = asyncio.run(load)
                    rounds[name].append((taken, [1000 * each for each, _ in found]))
            for name, figures in rounds.items():
                latencies = np.concatenate([each for _, each in figures])
                rate = len(latencies) / sum(taken for taken, _ in figures)
                capacity, cells = (
                    capacity or rate,
                    " | ".join(f"{n:.1f}" for n in (rate, *np.percentile(latencies, [50, 95]))),
                )
                print(f"| {f'{share:.0%}' if share else f'{CLIENTS} clients'} | {name} | {cells} |", flush=True)


async def soak(port, requests, wanted):
    client, generator, waiting, seen = Client(port), random.Random(0), iter(range(10_000)), Counter()
    bad = [message(b"{"), message(b'{"text": 7}'), message(b"x", "image/png"), message(b'{"text": "a", "steps": 0}')]

    async def one():
        for number in waiting:
            index, kind = (
                generator.randrange(len(requests)),
                generator.choices(["good", "bad", "dropped"], [8, 1, 1])[0],
            )
            if kind == "dropped":
                _, writer = await asyncio.open_connection("127.0.0.1", port)
                writer.write(requests[index][: generator.choice([20, -3, None])])
                await writer.drain()
                writer.close()
                status = None
            else:
                status, body = await client.send(requests[index] if kind == "good" else generator.choice(bad))
                assert status == 503 or (status == 200 if kind == "good" else 400 <= status < 500), body
                assert status != 200 or json.loads(body)["predictions"] == [wanted[index]]
                await asyncio.sleep(0.05 * (status == 503))
            seen[kind, status] += 1
            if number % 2000 == 1999:
                with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
                    memory = re.search(r"^process_resident_memory_bytes (.*)", reply.read().decode(), re.M)[1]
                print(f"After {number + 1:,}: {float(memory) / 1e6:.0f} MB", flush=True)

    await asyncio.gather(*(one() for _ in range(CLIENTS)))
    print(*(f"{kind} {status or ''}: {count:,}" for (kind, status), count in sorted(seen.items())), sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--soak", action="store_true")
    parser.add_argument("--inputs", type=int, default=1000, help="the most different ones")
    parser.add_argument("--seconds", type=float, default=2, help="of one round")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--loads", type=float, nargs="*", default=[0.5, 0.8])
    arguments = parser.parse_args()
    model = haltwise.load(arguments.model, device="cpu")
    sources = [each.source for each in split_store(model, arguments.data, None).examples]
    sources = random.Random(0).sample(sources, min(len(sources), arguments.inputs))
    requests, wanted = list(map(request_for, sources)), approximately([vars(each) for each in model.predict(sources)])
    gc.freeze()
    if not arguments.soak:
        return compare(arguments, requests, wanted)
    with ExitStack() as stack:
        return asyncio.run(soak(start(stack, arguments.model, "--max-queue", 48), requests, wanted))


if __name__ == "__main__":
    main()
