"""Run an outside agent, a command or an async function, in the place of a model."""
