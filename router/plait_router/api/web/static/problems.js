// Says what went wrong in a user's words, and which remedy the page should offer.

export const FULL = { problem: "This conversation is full: the model's context has no more room.", remedy: "new" };

/** Returns fields for the answer. `fields` are those of the request that failed. */
export function problemOf(error, fields) {
  const retry = (problem) => ({ problem, remedy: "retry" });
  switch (error.code) {
    case "unreachable":
      return retry("The server cannot be reached. Check that it is running.");
    case "disconnected":
      return retry("The connection to the server was lost before the answer ended.");
    case "overloaded":
      return retry("The server is busy with other requests.");
    case "engine_failed":
      return retry("The server is stopping, or its model has failed.");
    case "invalid_api_key":
      return { problem: "This server needs an API key, and yours is missing or wrong.", remedy: "key" };
    case "model_not_found":
      return retry(`The adapter “${fields.model}” is not loaded. Choose another at the top.`);
    case "context_length_exceeded":
    case "body_too_large":
      return tooLong(fields.messages);
  }
  if (error.status === 413) return tooLong(fields.messages);
  if (error.status === 400) return retry(`The server refused the request: ${error.message}`);
  if (error.message) return retry(`The answer failed: ${error.message}`);
  return retry(`The server, or a proxy before it, answered with status ${error.status}.`);
}

/** A new chat is no help if this one has only just begun. */
function tooLong(messages) {
  const has = (role) => messages.some((message) => message.role === role);
  const refused = (problem, remedy) => ({ ending: "refused", problem, remedy });
  if (has("assistant")) return refused("This conversation is full: your message does not fit any more.", "new");
  const subject = has("system") ? "With the system prompt, this message" : "This message";
  return refused(`${subject} is too long for the server.`, "edit");
}
