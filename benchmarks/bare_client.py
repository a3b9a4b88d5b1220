"""The floor: send each turn of the conversations and parse the reply. No tools, scores or records."""

import asyncio
import json
import sys
from pathlib import Path

import aiohttp


async def main(url, path, concurrency, repeats):
    job = json.loads(Path(path).read_text())
    waiting = iter(job["conversations"] * int(repeats))

    async def work(session):
        for messages in waiting:
            for turn in range(2, len(messages), 2):
                body = {"model": "m", "messages": messages[:turn], "tools": job["tools"]}
                async with session.post(f"{url}/chat/completions", json=body, raise_for_status=True) as reply:
                    await reply.json()

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(work(session) for _ in range(int(concurrency))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
