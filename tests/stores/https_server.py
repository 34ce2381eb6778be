"""Mooncake's HTTP metadata server behind TLS and a Basic login.

https_server.py MOONCAKE_FOLDER PORT CERTIFICATE KEY AUTHORIZATION
"""

import logging
import runpy
import ssl
import sys

from aiohttp import web

mooncake, port, certificate, key, authorization = sys.argv[1:]


@web.middleware
async def check_login(request, handler):
    if request.headers.get("Authorization") != authorization:
        raise web.HTTPUnauthorized()
    return await handler(request)


logging.basicConfig(level=logging.INFO)
app = runpy.run_path(f"{mooncake}/http_metadata_server.py")["KVBootstrapServer"](int(port), "127.0.0.1").app
app.middlewares.append(check_login)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(certificate, key)
web.run_app(app, host="127.0.0.1", port=int(port), ssl_context=context)
