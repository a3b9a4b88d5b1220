"""The conversations under Inspect AI at its leanest. Its tools only look their results up."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageSystem, ChatMessageUser, execute_tools, get_model
from inspect_ai.scorer import exact
from inspect_ai.solver import solver
from inspect_ai.tool import ToolDef, ToolParams


def lookup_tool(spec, results):
    async def execute(**kwargs: Any):
        return results[spec["name"], json.dumps(kwargs, sort_keys=True)]

    parameters = ToolParams(**spec["parameters"])
    for name, parameter in parameters.properties.items():
        parameter.description = parameter.description or name  # Inspect AI demands one
    return ToolDef(execute, name=spec["name"], description=spec["description"], parameters=parameters)


@solver
def until_answer(tools):
    async def solve(state, generate):
        while True:
            state.output = await get_model().generate(state.messages, tools)
            state.messages.append(state.output.message)
            call = state.output.message.tool_calls[0]
            if call.function == "submit_answer":
                state.output.completion = json.dumps(call.arguments, sort_keys=True)
                return state
            state.messages += (await execute_tools(state.messages, tools)).messages

    return solve


def arguments(message):
    return json.dumps(json.loads(message["tool_calls"][0]["function"]["arguments"]), sort_keys=True)


def main(url, path, concurrency, repeats, logs):
    job = json.loads(Path(path).read_text())
    results, samples = {}, []
    for system, user, *turns in job["conversations"]:
        for call, result in zip(turns[::2], turns[1::2], strict=False):
            results[call["tool_calls"][0]["function"]["name"], arguments(call)] = result["content"]
        opening = [ChatMessageSystem(content=system["content"]), ChatMessageUser(content=user["content"])]
        samples.append(Sample(input=opening, target=arguments(turns[-1])))
    tools = [lookup_tool(tool["function"], results) for tool in job["tools"]]
    os.environ["LOOPBACK_API_KEY"] = "none"
    (log,) = inspect_ai.eval(
        inspect_ai.Task(dataset=samples, solver=until_answer(tools), scorer=exact(), epochs=int(repeats)),
        model="openai-api/loopback/m",
        model_base_url=url,
        max_connections=int(concurrency),
        log_dir=logs,
        display="none",
        log_realtime=False,
        ctl_server=False,
        log_model_api=False,
        log_buffer=500,
    )
    if log.status != "success" or log.results.scores[0].metrics["mean"].value != 1:
        sys.exit(f"Inspect AI did not hold the same conversation: {log.error or log.results}")


if __name__ == "__main__":
    main(*sys.argv[1:])
