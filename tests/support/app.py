"""The server's app in this process, where requests that are sent together are sure to share a batch."""

import asyncio
import json

import httpx

from rlserve.serving.app import make_app
from rlserve.serving.reload import Watcher
from rlserve.serving.settings import Settings


def app_for(path, **settings):
    chosen = Settings(name="p", **{"seed": 7} | settings)
    return make_app(Watcher(path, chosen), chosen)


def together(app, bodies, path="/act"):
    texts = [body if isinstance(body, str) else json.dumps(body) for body in bodies]

    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as http:
            return await asyncio.gather(*(http.post(path, content=each) for each in texts))

    return asyncio.run(send())
