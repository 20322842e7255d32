"""Depth-wise batching against packed batches that are not refilled, over HTTP on loopback.

The tagger in int8 gets one thread, and HTTP and the clients share the other core. A request holds one sentence.
Throughput is that of 64 clients who each send a request as soon as their last is answered. Latency is taken there, and
under random arrivals at a share of the whole batches' throughput. The two servers take turns, on the same arrivals,
and their rounds are pooled.

In the soak, one server gets 10,000 requests from more clients than its queue holds, a fifth of them bad or dropped.
"""

import asyncio
import gc
import json
import random
import re
import time
import urllib.request
from collections import Counter
from contextlib import ExitStack

import numpy as np
from peers import export_of
from pretrained import tagger

import haltwise
from approximate import approximately
from haltwise.inference.datasets import split_store
from processes import HALTWISE, running

CLIENTS, INPUTS, ROUNDS, ROUND_SECONDS, LOAD = 64, 300, 6, 5, 0.8


def message(body, kind="application/json"):
    head = f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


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
    process = stack.enter_context(running([*HALTWISE, "serve", model, "--port", 0, "--json", *flags], stderr=None))
    return int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])


def compare(ports, requests, wanted):
    for port in ports.values():
        seconds, found = asyncio.run(closed_loop(port, requests))
        assert [json.loads(body)["predictions"][0] for _, body in found] == wanted
    count, figures = round(ROUND_SECONDS * len(requests) / seconds), {}
    for title, share in (("closed", None), ("open", LOAD)):
        rounds, rate = {name: [] for name in ports}, share and share * figures["closed"]["whole"]["inputs_a_second"]
        for seed in range(ROUNDS):
            chosen = random.Random(seed).choices(requests, k=round(count * (share or 1)))
            for name, port in list(ports.items())[:: 1 if seed % 2 else -1]:
                taken, found = asyncio.run(open_loop(port, chosen, rate, seed) if rate else closed_loop(port, chosen))
                rounds[name].append((taken, [1000 * each for each, _ in found]))
        figures[title] = {name: summary(each) for name, each in rounds.items()}
    return figures


def summary(rounds):
    latencies = np.concatenate([each for _, each in rounds])
    rate = len(latencies) / sum(taken for taken, _ in rounds)
    return {"inputs_a_second": rate, "p50_ms": np.percentile(latencies, 50), "p95_ms": np.percentile(latencies, 95)}


async def soak(port, requests, wanted):
    client, generator, waiting, seen = Client(port), random.Random(0), iter(range(10_000)), Counter()
    megabytes = []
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
                megabytes.append(float(memory) / 1e6)

    await asyncio.gather(*(one() for _ in range(CLIENTS)))
    return {"megabytes": megabytes, "replies": {f"{kind} {status}": count for (kind, status), count in seen.items()}}


def serving(harness):
    model = haltwise.load(folder := export_of(harness, tagger(harness), "wikigold"))
    texts = [each.source for each in split_store(model, harness.data / "wikigold", "test").examples]
    texts = list(map(str, random.Random(0).sample(texts, INPUTS)))
    requests = [message(json.dumps({"text": each}).encode()) for each in texts]
    wanted = approximately([vars(each) for each in model.predict(texts)])
    gc.freeze()
    with ExitStack() as stack:
        ports = {name: start(stack, folder, "--batching", name) for name in ("whole", "depth")}
        figures = compare(ports, requests, wanted)
        return figures | {"soak": asyncio.run(soak(start(stack, folder, "--max-queue", 48), requests, wanted))}
