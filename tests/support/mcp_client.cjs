// Follow order_fulfillment with the TypeScript SDK's client, from the server's replies alone. Prints the run id.
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");
const { StreamableHTTPClientTransport } = require("@modelcontextprotocol/sdk/client/streamableHttp.js");

async function main({ url, command, inputs }) {
  const client = new Client({ name: "test", version: "1" });
  await client.connect(
    url
      ? new StreamableHTTPClientTransport(new URL(url))
      : new StdioClientTransport({ command: command[0], args: command.slice(1), env: process.env }),
  );
  const { tools } = await client.listTools();
  const send = async (name, args) => {
    const result = await client.callTool({ name, arguments: args });
    if (result.isError) throw new Error(result.content[0].text);
    return JSON.parse(result.content[0].text);
  };

  const sop_name = "order_fulfillment";
  let reply = await send("run_sop", { sop_name });
  const known = { ...inputs, run_id: reply.run_id };
  while (reply.current_step < reply.total_steps) {
    const name = reply.instruction.match(/\*\*Tools:\*\* `(\w+)`/)[1];
    const needed = tools.find((tool) => tool.name === name).inputSchema.required;
    const result = await send(name, Object.fromEntries(needed.map((argument) => [argument, known[argument]])));
    Object.assign(known, result);
    const step_output = JSON.stringify(result);
    reply = await send("run_sop", { sop_name, run_id: known.run_id, current_step: reply.current_step + 1, step_output });
  }
  await send("submit_answer", { run_id: known.run_id, expected_output: known.decision });
  await client.close();
  console.log(known.run_id);
}

main(JSON.parse(process.argv[2])).catch((error) => {
  console.error(error);
  process.exit(1);
});
