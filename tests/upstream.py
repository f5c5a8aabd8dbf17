"""An MCP server on the official SDK, for the proxy to stand before.

Usage: upstream.py JOURNAL [stdio | http | json | sse]. Each call that arrives is a line in JOURNAL.
An HTTP server prints its URL.
"""

import socket
import sys
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel, Field

server = MCPServer("upstream", log_level="ERROR")


def record(event):
    with open(sys.argv[1], "a") as journal:
        journal.write(event + "\n")


@server.tool()
async def insert_and_execute_cell(code: str = "") -> str:
    record("cell")
    return code


@server.tool()
async def pay(amount: int) -> str:
    record(f"pay {amount}")
    return f"paid {amount}"


@server.tool()
async def secret() -> str:
    record("secret")
    return "secret"


@server.tool()
async def wait(context: Context) -> str:
    await context.report_progress(1, 2, "half way")
    try:
        await anyio.sleep_forever()
    finally:
        record("cancelled")


@server.tool()
async def header(
    context: Context, region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]
) -> str:
    return f"{region} {context.headers['authorization']}"


class Name(BaseModel):
    name: str


def ask_name() -> Elicit[Name]:
    return Elicit("Your name?", Name)


@server.tool()
async def greet(answer: Annotated[Name, Resolve(ask_name)]) -> str:
    return f"hello {answer.name}"


@server.resource("note://one")
async def note() -> str:
    return "a note"


transport = sys.argv[2]
if transport == "stdio":
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", 0))
    path = "sse" if transport == "sse" else "mcp"
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/{path}", flush=True)
    if transport == "sse":
        app = server.sse_app()
    else:
        app = server.streamable_http_app(json_response=transport == "json")
    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
