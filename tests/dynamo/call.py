"""Calls workers directly, as another Dynamo component would. Takes a JSON list of [namespace, request]."""

import asyncio
import json
import sys

from dynamo.runtime import DistributedRuntime


async def main():
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp")
    for namespace, request in json.loads(sys.argv[1]):
        client = await runtime.endpoint(f"{namespace}.backend.generate").client()
        await client.wait_for_instances()
        try:
            print("chunks:", [chunk.data() async for chunk in await client.round_robin(request)], flush=True)
        except Exception as error:
            print("error:", repr(error), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
