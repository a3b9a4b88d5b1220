"""An agent on the OpenAI Agents SDK, for `sopeval run --agent "python on_openai_agents.py MODEL"`.

It reads OPENAI_API_KEY, and OPENAI_BASE_URL for another endpoint.
"""

import asyncio
import json
import sys

from agents import Agent, ModelBehaviorError, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from agents.mcp import MCPServerStreamableHttp
from openai import AsyncOpenAI


async def main(system: str, task: str, mcp_url: str) -> None:
    set_tracing_disabled(True)
    model = OpenAIChatCompletionsModel(sys.argv[1], AsyncOpenAI())
    async with MCPServerStreamableHttp(
        {"url": mcp_url}, cache_tools_list=True, client_session_timeout_seconds=120
    ) as server:
        agent = Agent(name="operator", instructions=system, model=model, mcp_servers=[server])
        try:
            result = await Runner.run(agent, task, max_turns=None)  # sopeval limits the calls
            print(result.final_output)
            usage = result.context_wrapper.usage
        except ModelBehaviorError as error:  # exit 0, so that the trial counts against the model
            print(error, file=sys.stderr)
            usage = error.run_data.context_wrapper.usage
    print(json.dumps({"usage": {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}}))


asyncio.run(main(**json.load(sys.stdin)))
