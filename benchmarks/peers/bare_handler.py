"""A server that does nothing, to show what HTTP and a busy machine cost by themselves. Usage: --port PORT"""

import sys

import uvloop
from aiohttp import web


async def handle(request):
    await request.read()
    return web.json_response({})


app = web.Application()
app.router.add_route("*", "/{path:.*}", handle)
web.run_app(app, host="127.0.0.1", port=int(sys.argv[-1]), access_log=None, loop=uvloop.new_event_loop())
