"""An agent on pydantic-ai, for `sopeval run --agent "python on_pydantic_ai.py MODEL"`.

It reads OPENAI_API_KEY, and OPENAI_BASE_URL for another endpoint.
"""

import asyncio
import json
import sys

from pydantic_ai import Agent, RunUsage, UnexpectedModelBehavior, UsageLimits
from pydantic_ai.mcp import MCPToolset
from pydantic_ai.models.openai import OpenAIChatModel


async def main(system: str, task: str, mcp_url: str) -> None:
    Agent.instrument_all(False)
    tools = MCPToolset(mcp_url, tool_error_behavior="failed")  # the model reads a failure, and carries on
    agent = Agent(OpenAIChatModel(sys.argv[1]), instructions=system, toolsets=[tools])
    usage, unlimited = RunUsage(), UsageLimits(request_limit=None)  # sopeval limits the calls
    try:
        print((await agent.run(task, usage=usage, usage_limits=unlimited)).output)
    except UnexpectedModelBehavior as error:  # exit 0, so that the trial counts against the model
        print(error, file=sys.stderr)
    print(json.dumps({"usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}}))


asyncio.run(main(**json.load(sys.stdin)))
