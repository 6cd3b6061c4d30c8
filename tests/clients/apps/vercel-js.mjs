// The Vercel AI SDK with its default provider, which uses the Responses API. It types two turns, and takes no audio.

import { openai } from "@ai-sdk/openai";
import { stepCountIs, streamText, tool } from "ai";
import { z } from "zod";
import { forecast, instructions, microphone, report } from "./bridge.mjs";

const tools = { weather: tool({ description: "Look up the weather.", inputSchema: z.object({ city: z.string() }), execute: forecast }) };
const messages = [];

microphone().resume();
for (const content of ["How is the weather today?", "Please repeat that for me."]) {
  messages.push({ role: "user", content });
  const onError = ({ error }) => report("error", String(error));
  const result = streamText({ model: openai("gpt-5"), instructions, messages, tools, stopWhen: stepCountIs(3), onError });
  report("said", await result.text);
  messages.push(...(await result.responseMessages));
}
