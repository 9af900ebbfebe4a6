// The server's routes. Their addresses are relative, so a proxy's path prefix carries over.

import { settings } from "./settings.js";

const DATA = "data: ";

/** `code` is the server's, or "unreachable" or "disconnected". */
export class ApiError extends Error {
  constructor({ message, code, param }, status = 0) {
    super(message);
    Object.assign(this, { code, param, status });
  }
}

export async function listModels() {
  const response = await request("v1/models", { cache: "no-store" });
  return (await response.json()).data;
}

/** Yields the chunks of a chat completion, and throws unless the stream reaches its end. */
export async function* chatChunks(fields, signal) {
  const body = {
    ...fields,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    return_token_sources: true,
  };
  for await (const line of linesOf(await startChat(body, signal))) {
    if (!line.startsWith(DATA)) continue;
    const data = line.slice(DATA.length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new ApiError(chunk.error);
    yield chunk;
  }
  throw new ApiError({ code: "disconnected" });
}

/** Max tokens is only an upper bound here. If the context has less room, the answer takes what is left. */
async function startChat(body, signal) {
  const post = (sent) => request("v1/chat/completions", { method: "POST", body: JSON.stringify(sent), signal });
  try {
    return await post(body);
  } catch (error) {
    const isOverTheRoom = ["context_length_exceeded", "max_tokens_too_large"].includes(error.code);
    if (isOverTheRoom && error.param === "max_tokens") return post({ ...body, max_tokens: undefined });
    throw error;
  }
}

async function request(path, options) {
  const headers = { "Content-Type": "application/json" };
  const key = settings.key.trim();
  // A header holds bytes, and the server expects those of UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new ApiError({ code: "unreachable" });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy may answer in HTML
  throw new ApiError(body?.error ?? {}, response.status);
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
