"""The steps of several replies as one stream."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tokenweir.generation.reply import Reply
from tokenweir.generation.steps import Step


async def merged_steps(replies: list[Reply]) -> AsyncGenerator[Step, None]:
    queue: asyncio.Queue[Step | Exception] = asyncio.Queue(len(replies))

    async def pump(reply: Reply) -> None:
        try:
            async with aclosing(reply.steps()) as steps:
                async for step in steps:
                    await queue.put(step)
        except Exception as error:
            await queue.put(error)

    pumps, unfinished = [asyncio.create_task(pump(reply)) for reply in replies], len(replies)
    try:
        while unfinished:
            if isinstance(step := await queue.get(), Exception):
                raise step
            unfinished -= step.outcome is not None
            yield step
    finally:
        for task in pumps:
            task.cancel()
